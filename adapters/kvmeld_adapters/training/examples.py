"""From rows of data to examples: what the sharer sent, and what the receiver should then say."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from kvmeld_adapters.chat import with_system
from kvmeld_adapters.data.rows import Row
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.recipe import Recipe, Stage
from kvmeld_adapters.training.scramble import scrambler
from kvmeld_adapters.training.sharer import Ask, Sharer

_RECONSTRUCT = [{"role": "user", "content": "Repeat the hidden message word for word."}]
_SUBSTANTIAL_ANSWER = 64  # characters


class Example(NamedTuple):
    prompt: list[int]
    target: list[int]
    kv: Tensor  # the sharer's message, as captured
    context: list[int]  # the receiver's own rendering of the row
    same_tokens: list[tuple[int, int]]  # (message, target) tokens that end at the same character


class Examples:
    """Gives each stage its own rows; they are reused only when the data runs out."""

    def __init__(
        self, recipe: Recipe, rows: Sequence[Row], sharer: LanguageModel, receiver: LanguageModel
    ) -> None:
        self._recipe, self._sharer, self._receiver = recipe, sharer.tokenizer, receiver.tokenizer
        self._rows = [
            row._replace(sharer_messages=with_system(row.sharer_messages, recipe.evidence_prompt))
            if row.sharer_messages != row.messages
            else row
            for row in rows
        ]
        random.Random(recipe.seed).shuffle(self._rows)
        self._used: set[int] = set()
        self.skipped: set[int] = set()

    def choose(self, stage: Stage) -> list[Row]:
        def rank(index: int) -> tuple[bool, bool]:
            brief = len(self._rows[index].answer) < _SUBSTANTIAL_ANSWER
            return index in self._used, brief and stage.objective == "reconstruction"

        chosen = []
        for index in sorted(range(len(self._rows)), key=rank):
            if not self._usable(self._rows[index]):
                self.skipped.add(index)
                continue
            self._used.add(index)
            chosen.append(self._rows[index])
            if len(chosen) == stage.examples:
                break
        if not chosen:
            raise InputError(
                f"none of the {len(self._rows)} rows has an answer and a prompt of at most "
                f"{self._recipe.max_prompt_tokens} tokens (max_prompt_tokens)"
            )
        return chosen

    def _usable(self, row: Row) -> bool:
        prompts = (self._sharer, row.sharer_messages), (self._receiver, row.messages)
        return bool(row.answer.strip()) and all(
            len(tokenizer.render(messages).ids) <= self._recipe.max_prompt_tokens
            for tokenizer, messages in prompts
        )

    def build(self, stage: Stage, rows: list[Row], run: Sharer, layers: list[int]) -> list[Example]:
        reconstruct = stage.objective == "reconstruction"
        instruction = self._receiver.render(_RECONSTRUCT).ids
        scramble = scrambler(stage, (row.answer for row in self._rows), self._recipe.seed)
        cap = stage.max_tokens or self._recipe.max_draft_tokens
        asks = [
            Ask(
                self._sharer.render(row.sharer_messages).ids,
                self._as_message(scramble(row.answer), cap) if reconstruct else None,
            )
            for row in rows
        ]
        examples = []
        messages = run(asks, layers, cap)
        for row, message in zip(rows, messages, strict=True):
            said = (
                message.ids
                if reconstruct or stage.target == "draft"
                else self._as_message(row.answer, cap)
            )
            target, same_tokens = self._as_target(said)
            if message.ids and target:
                context = self._receiver.render(row.messages).ids
                prompt = instruction if reconstruct and not stage.in_context else context
                examples.append(Example(prompt, target, message.kv, context, same_tokens))
        if not examples:
            raise InputError(f"the sharer wrote nothing for any row of the {stage.objective} stage")
        return examples

    def _as_message(self, answer: str, cap: int) -> list[int]:
        ids = [*self._sharer.encode(answer).ids, self._sharer.hf.eos_token_id]
        return ids[:cap]

    def _as_target(self, ids: list[int]) -> tuple[list[int], list[tuple[int, int]]]:
        """The sharer's tokens in the receiver's. Only a message that ended teaches it to end."""
        ended = ids[-1:] == [self._sharer.hf.eos_token_id]
        body = ids[: len(ids) - ended]
        target = self._receiver.encode(self._sharer.decode(body))
        by_end = {end: index for index, (_, end) in enumerate(target.offsets)}
        ends = (len(self._sharer.decode(body[: i + 1])) for i in range(len(body)))
        same = [(i, by_end[end]) for i, end in enumerate(ends) if end in by_end]
        if not ended:
            return target.ids, same
        return [*target.ids, self._receiver.hf.eos_token_id], [*same, (len(body), len(target.ids))]
