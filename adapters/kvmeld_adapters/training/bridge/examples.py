"""From rows to examples: what the sharer is asked, and what the receiver should then say."""

import random
from collections.abc import Mapping, Sequence

from kvmeld_adapters.chat import Messages, with_system
from kvmeld_adapters.data.choices import find_choice
from kvmeld_adapters.data.row import Row
from kvmeld_adapters.data.wording import Posed
from kvmeld_adapters.messages import Ask
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.bridge.scramble import Scrambler
from kvmeld_adapters.training.bridge.targets import Setup, Targets
from kvmeld_adapters.training.learner import Example
from kvmeld_adapters.training.recipe import Recipe, Stage

_KEY_TOKENS = 16


class Examples:
    def __init__(
        self, recipe: Recipe, rows: Sequence[Row], sharer: LanguageModel, receiver: LanguageModel
    ) -> None:
        self._recipe, self._plan = recipe, recipe.bridge
        self._sharer, self._receiver = sharer.tokenizer, receiver.tokenizer
        self._targets = Targets(sharer, receiver)
        self._message_end = sharer.tokenizer.turn_end_id
        scrambles = any(stage.scramble for stage in recipe.stages.values())
        texts = (row.answers[0] for row in rows[:50_000] if scrambles)
        self._scramble = Scrambler(texts, self._sharer, recipe.seed)
        self._rng = random.Random(recipe.seed)
        instruction = [{"role": "user", "content": self._plan.instruction}]
        self._instruction = with_system(instruction, self._plan.instruction_system)

    def objection(self, stage: Stage, posed: Posed) -> str | None:
        limit = stage.max_prompt_tokens or self._recipe.max_prompt_tokens
        for tokenizer, messages in (
            (self._sharer, self._told(posed)),
            (self._receiver, posed.messages),
        ):
            if not tokenizer.fits(messages, limit):
                return f"a prompt over {limit} tokens"
        if stage.objective != "reconstruction" and stage.target == "draft":
            return None
        if stage.objective != "reconstruction" and not posed.replies:
            return "no reply in their wording"
        tokens = len(self._receiver.encode(_payload(posed.row, stage)).ids)
        if (
            stage.whole
            and not stage.min_tokens <= tokens < stage.max_tokens - _KEY_TOKENS * stage.key
        ):
            return f"an answer outside {stage.min_tokens} to {stage.max_tokens} tokens"
        return None

    def asks(self, stage: Stage, posed: Posed) -> list[Ask]:
        prompt = tuple(self._sharer.render(self._told(posed)).ids)
        if stage.objective == "reconstruction":
            payload = self._scramble(_payload(posed.row, stage), stage)
            ids = [*self._sharer.encode(payload).ids, self._message_end]
            return [Ask(prompt, tuple(ids[: stage.max_tokens]))]
        if self._plan.source == "prompt":
            return [Ask((), prompt)]
        return [Ask(prompt, None, stage.max_draft_tokens or self._plan.max_draft_tokens)]

    def build(
        self,
        stage: Stage,
        rows: Sequence[Posed],
        asks: Sequence[list[Ask]],
        said: Mapping[Ask, list[int]],
    ) -> list[list[Example]]:
        paired = zip(rows, asks, strict=True)
        return [self._build(stage, posed, ask, said[ask]) for posed, (ask,) in paired]

    def _build(self, stage: Stage, posed: Posed, ask: Ask, message: list[int]) -> list[Example]:
        """A row's examples: none if its message is of no use, and one for each reply of a task."""
        ended = self._targets.ended(message)
        if not message or (stage.whole and ask.forced is None and not ended):
            return []
        said = self._sharer.decode(message)
        setup = Setup(paced=self._rng.random() >= stage.unpaced)
        drafted = ask.forced is None
        if stage.objective == "reconstruction" or (stage.target == "draft" and drafted):
            own = drafted or self._rng.random() < stage.in_context
            prompt = self._receiver.render(posed.messages if own else self._instruction).ids
            targets = self._targets
            target = targets.of_draft(message) if drafted else targets.of_text(said, ended)
            return [Example(prompt, target, setup, ask)] if target else []
        examples = []
        for reply in posed.replies:
            prefix, text = reply.prefix, reply.text
            if reply.after_lead:
                named = find_choice(said, posed.row.choices) if drafted else None
                if not named or named.letter_at is None:
                    continue
                lead = said[: named.letter_at]
                prefix = lead.rstrip(" ")
                text = lead[len(prefix) :] + text
            prompt = self._receiver.render(posed.messages, prefix).ids
            if target := self._targets.of_text(text, reply.ends)[: stage.max_tokens]:
                examples.append(
                    Example(
                        prompt,
                        target,
                        Setup(len(self._receiver.encode(prefix).ids), setup.paced),
                        ask,
                    )
                )
        return examples

    def _told(self, posed: Posed) -> Messages:
        if posed.sharer_messages is None:
            return posed.messages
        return with_system(posed.sharer_messages, self._plan.evidence_prompt)


def _payload(row: Row, stage: Stage) -> str:
    """A row's answer. For reconstruction, a short one is filled out from the rest of its row."""
    if stage.objective != "reconstruction" or row.kind in ("chat", "question"):
        return row.answers[0]
    rest = [row.solution, *(paragraph.text for paragraph in row.evidence[:1])]
    if row.choices:
        rest += [row.question, *row.choices]
    return " ".join(filter(None, [row.answers[0], *rest]))
