"""The collaboration objective's examples, which teach a receiver to weigh the message.

One draft serves several examples. The receiver is taught to follow a draft that has the answer, to
overrule one when its own prompt has the answer, and to write in the form that it was asked for.
Where the message has nothing to offer, the guard teaches it to predict as it would alone.
"""

import json
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kvmeld_adapters.chat import Messages, with_system
from kvmeld_adapters.data.choices import find_choice
from kvmeld_adapters.data.holders import contains_answer
from kvmeld_adapters.data.row import LETTERS, Row
from kvmeld_adapters.data.wording import Posed
from kvmeld_adapters.messages import Ask
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.bridge.scenes import Scene, Scenes, instructed, question_with
from kvmeld_adapters.training.bridge.targets import Setup, Targets
from kvmeld_adapters.training.learner import Example
from kvmeld_adapters.training.recipe import Recipe, Stage

_GUARDED_TOKENS = 16  # after an unrelated message, or past the end of one that was cut off
_JSON_LAYOUTS = (  # what stands before the key, before the value, and after it
    ("{", ": ", "}"),
    ("{", ":", "}"),
    ("{ ", ": ", " }"),
    ("{ ", " : ", " }"),
    ("{\n  ", ": ", "\n}"),
    ("{\n", ": ", "\n}"),
)


class _Draft(NamedTuple):
    ask: Ask
    ids: list[int]
    text: str


class _Answer(NamedTuple):
    target: list[int]
    prefix: str = ""
    instruction: str = ""  # that the receiver's prompt ends with


class _Lesson(NamedTuple):
    messages: Messages
    answer: _Answer
    draft: _Draft | None  # None: another row's
    guarded_from: int | None = None
    cut: int | None = None


class Lessons:
    def __init__(
        self, recipe: Recipe, rows: Sequence[Row], sharer: LanguageModel, receiver: LanguageModel
    ) -> None:
        self._recipe, self._phrasings = recipe, recipe.phrasings
        self._sharer, self._receiver = sharer.tokenizer, receiver.tokenizer
        self._scene = Scenes(recipe.phrasings, rows, recipe.seed)
        self._targets = Targets(sharer, receiver)
        self._rng = random.Random(f"{recipe.seed} lessons")
        self._answered: tuple[Scene, _Draft] | None = None  # the last row answered in a sentence

    def objection(self, stage: Stage, posed: Posed) -> str | None:
        limit, scene = stage.max_prompt_tokens or self._recipe.max_prompt_tokens, self._scene(posed)
        prompts = filter(None, (scene.informed, scene.uninformed))
        if all(self._sharer.fits(messages, limit) for messages in prompts):
            return None
        return f"a prompt over {limit} tokens"

    def asks(self, stage: Stage, posed: Posed) -> list[Ask]:
        """The informed draft, then any uninformed one. Long answers get varied limits."""
        scene, plan = self._scene(posed), self._recipe.bridge
        limit = stage.max_draft_tokens or plan.max_draft_tokens
        if scene.holder or posed.row.kind == "choice":
            limit = min(limit, stage.max_tokens)
        else:
            rng = random.Random(f"{self._recipe.seed} limit {posed.row.question}")
            limit = max(limit // rng.choice((1, 2, 3, 4)), 1)
        system = plan.evidence_prompt if scene.uninformed else None
        return [
            Ask(tuple(self._sharer.render(with_system(told, system)).ids), None, limit)
            for told in filter(None, (scene.informed, scene.uninformed))
        ]

    def build(
        self,
        stage: Stage,
        rows: Sequence[Posed],
        asks: Sequence[list[Ask]],
        said: Mapping[Ask, list[int]],
    ) -> list[list[Example]]:
        """Each row's examples: none if one of its drafts is empty."""
        drafts = [[_Draft(a, said[a], self._sharer.decode(said[a])) for a in own] for own in asks]
        usable = [index for index, own in enumerate(drafts) if all(draft.ids for draft in own)]
        built: list[list[Example]] = [[] for _ in rows]
        self._answered = None
        for place, index in enumerate(usable):
            for lesson in self._lessons(stage, self._scene(rows[index]), drafts[index]):
                if not lesson.draft and len(usable) > 1:
                    other = usable[place - self._rng.randrange(1, len(usable))]
                    lesson = lesson._replace(draft=self._rng.choice(drafts[other]))
                if lesson.draft and lesson.answer.target:
                    built[index].append(self._example(lesson, lesson.draft.ask))
        return built

    def _example(self, lesson: _Lesson, ask: Ask) -> Example:
        (target, prefix, instruction), guarded_from = lesson.answer, lesson.guarded_from
        prompt = self._receiver.render(instructed(lesson.messages, instruction), prefix).ids
        if guarded_from is not None:
            target = target[: guarded_from + _GUARDED_TOKENS]
        prefix_tokens = len(self._receiver.encode(prefix).ids)
        setup = Setup(prefix_tokens, cut=lesson.cut, guarded_from=guarded_from)
        return Example(prompt, target, setup, ask)

    def _lessons(self, stage: Stage, scene: Scene, drafts: list[_Draft]) -> Iterator[_Lesson]:
        if scene.holder:
            return self._with_evidence(stage, scene, *drafts)
        if scene.posed.row.kind == "choice":
            return self._with_choices(stage, scene.posed, drafts[0])
        if scene.uninformed:
            return self._with_style(stage, scene, *drafts)
        return self._in_free_text(scene.posed.messages, drafts[0])

    def _with_evidence(
        self, stage: Stage, scene: Scene, informed: _Draft, uninformed: _Draft
    ) -> Iterator[_Lesson]:
        row, rng, chance = scene.posed.row, self._rng, self._chance
        frame = rng.choice(self._phrasings.evidence)
        holding = question_with(row, frame, scene.holder)
        lacking = question_with(row, frame, scene.other if chance(0.7) else "")
        is_short = row.kind != "chat"
        is_right = not is_short or contains_answer(informed.text, row.answers)
        # An answer such as "yes" is worked out, and is in no text. Any other would be a guess.
        can_answer = is_right or not contains_answer(scene.holder, row.answers)
        if is_right and not scene.brief:
            answer = self._following(informed)
        else:
            answer = self._brief_answer(row.answers[0], scene.brief)
        has_short_form = is_short and len(answer.target) < stage.max_tokens
        if is_right and not answer.prefix:  # the sharer was asked the same, so its wording will do
            answer = answer._replace(target=self._targets.of_draft(informed.ids))
        answer = answer._replace(target=answer.target[: stage.max_tokens])

        yield _Lesson(holding, answer, uninformed)
        if can_answer:
            yield _Lesson(lacking, answer, informed)
        if chance(0.4):
            yield _Lesson(holding, answer, informed)
        if chance(0.4):
            yield _Lesson(holding, answer, None)
        if chance(0.15):
            yield _Lesson(lacking, answer, None, guarded_from=0)
        if chance(0.25):  # neither has the evidence, and the sharer's guess is the better one
            guess = self._following(uninformed)._replace(instruction=scene.brief)
            yield _Lesson(question_with(row, frame, ""), guess, uninformed)
        if is_right and not (scene.brief or row.history) and self._targets.ended(informed.ids):
            if self._answered and chance(0.7):
                yield self._with_two_questions(scene, informed, *self._answered)
            self._answered = scene, informed
        if has_short_form:
            other_form = self._answer_in_any_form(row)
            if can_answer:
                yield _Lesson(lacking, other_form, informed)
            if chance(0.3):
                yield _Lesson(holding, other_form, uninformed)

    def _with_two_questions(
        self, scene: Scene, draft: _Draft, own: Scene, own_answer: _Draft
    ) -> _Lesson:
        """The draft answers one question, and the receiver's own evidence answers another."""
        parts = self._rng.sample([(scene.posed.row, draft), (own.posed.row, own_answer)], 2)
        (first, first_answer), (second, second_answer) = parts
        questions = f"{first.question} {second.question}"
        messages = self._rng.choice(self._phrasings.evidence).fill(own.holder, questions)
        if "chat" not in (first.kind, second.kind) and self._chance(0.3):
            field = f"{json.dumps(self._json_key(first))}: {json.dumps(first.answers[0])}"
            prefix = f'{{{field}, {json.dumps(self._json_key(second))}: "'
            value = json.dumps(second.answers[0], ensure_ascii=False)
            answer = _Answer(self._targets.of_text(value[1:] + "}", True), prefix)
        else:
            both = f"{first_answer.text} {second_answer.text}"
            answer = _Answer(self._targets.of_text(both, True))
        return _Lesson(messages, answer, draft)

    def _with_choices(self, stage: Stage, posed: Posed, draft: _Draft) -> Iterator[_Lesson]:
        row, named = posed.row, find_choice(draft.text, posed.row.choices)
        is_right = named is not None and named.choice == row.correct
        if is_right or stage.target == "draft":
            yield _Lesson(posed.messages, self._following(draft), draft)
        elif named and named.letter_at is not None:
            corrected = draft.text[: named.letter_at] + LETTERS[row.correct]
            yield _Lesson(posed.messages, _Answer(self._targets.of_text(corrected, False)), draft)
        for reply in posed.replies if is_right or stage.target == "reference" else ():
            if not reply.after_lead:
                target = self._targets.of_text(reply.text, reply.ends)[: stage.max_tokens]
                yield _Lesson(posed.messages, _Answer(target, reply.prefix), draft)
        if self._chance(0.15):
            yield _Lesson(posed.messages, self._following(draft), None, guarded_from=0)

    def _with_style(
        self, stage: Stage, scene: Scene, styled: _Draft, plain: _Draft
    ) -> Iterator[_Lesson]:
        """The receiver obeys an instruction that the sharer never saw."""
        target = self._targets.of_draft(styled.ids)[: stage.max_tokens]
        yield _Lesson(scene.informed, _Answer(target), plain)
        yield from self._in_free_text(scene.informed, styled)
        yield from self._in_free_text(scene.posed.messages, plain)

    def _in_free_text(self, messages: Messages, draft: _Draft) -> Iterator[_Lesson]:
        answer, length = self._following(draft), len(draft.ids)
        ended = self._targets.ended(draft.ids)

        def cut_off(cut: int) -> _Lesson:
            kept = len(self._targets.of_draft(draft.ids[:cut]))
            return _Lesson(messages, answer, draft, kept, cut)

        if ended or length < 2 * _GUARDED_TOKENS:
            yield _Lesson(messages, answer, draft)
        else:
            yield cut_off(length - _GUARDED_TOKENS)
        if length > 2 and self._chance(0.4):
            yield cut_off(self._rng.randrange(2, min(length, 2 * _GUARDED_TOKENS)))
        if self._chance(0.15):
            opening = self._targets.of_text(f" {draft.text}", ended)[: 2 * _GUARDED_TOKENS]
            yield _Lesson(
                messages, _Answer(opening, self._rng.choice(self._phrasings.openers)), draft
            )
        for _ in range(2):
            yield _Lesson(messages, answer, None, guarded_from=0)

    def _following(self, draft: _Draft) -> _Answer:
        return _Answer(self._targets.of_draft(draft.ids))

    def _brief_answer(self, answer: str, instruction: str = "") -> _Answer:
        instruction = instruction or self._rng.choice(self._phrasings.brief)
        if self._chance(0.3):
            return self._prefixed_answer(answer)._replace(instruction=instruction)
        return _Answer(self._targets.of_text(answer, True), "", instruction)

    def _prefixed_answer(self, answer: str) -> _Answer:
        reply = self._rng.choice(self._phrasings.prefixes)
        text = reply.text.format(answer=answer, letter="", solution="")
        return _Answer(self._targets.of_text(text, reply.ends), reply.prefix)

    def _answer_in_any_form(self, row: Row) -> _Answer:
        answer, draw = row.answers[0], self._rng.random()
        if draw < 0.35:
            return self._json_answer(row)
        if draw < 0.6:
            return self._prefixed_answer(answer)
        if draw < 0.85:
            return self._brief_answer(answer)
        form = self._rng.choice(self._phrasings.formats)
        target = self._targets.of_text(form.text.format(answer=answer), True)
        return _Answer(target, "", form.instruction)

    def _json_answer(self, row: Row) -> _Answer:
        """A schema forces the text up to the value, whether or not the prompt asks for JSON."""
        rng, key = self._rng, self._json_key(row)
        opening, colon, closing = rng.choice(_JSON_LAYOUTS)
        value = json.dumps(row.answers[0], ensure_ascii=False)
        start = f"{opening}{json.dumps(key)}{colon}"
        if self._chance(0.4):  # another field follows
            target = self._targets.of_text(f"{value[1:]},", False)
        else:
            target = self._targets.of_text(value[1:] + closing, True)
        request = rng.choice(self._phrasings.json_requests).format(key=key)
        return _Answer(target, f'{start}"', request if self._chance(0.3) else "")

    def _json_key(self, row: Row) -> str:
        words = re.findall(r"\b[a-z]{4,}\b", row.question)
        return self._rng.choice(words if words and self._chance(0.5) else self._phrasings.json_keys)

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability
