"""From an ordinary row to a scene: what each model is told, before the sharer drafts.

A row with evidence is split, so that one model can be given the answer and the other cannot. A row
without any lends its own short answer as evidence.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

from kvmeld_adapters.chat import Messages
from kvmeld_adapters.data.holders import contains_answer, needed_evidence, split_sentences
from kvmeld_adapters.data.row import Paragraph, Row
from kvmeld_adapters.data.wording import Posed
from kvmeld_adapters.training.bridge.phrasings import Frame, Phrasings

_SHORT_ANSWER_CHARS = 200  # a longer answer is not lent as evidence
_SHORT_PASSAGE_CHARS = 600  # a longer passage is never given whole


class Scene(NamedTuple):
    """The sharer drafts from `informed` and, if there is one, from `uninformed`."""

    posed: Posed
    informed: Messages  # has all that the answer depends on
    uninformed: Messages | None = None  # lacks the evidence, or an instruction
    holder: str = ""  # the evidence that holds the answer
    other: str = ""  # evidence that does not
    brief: str = ""  # a request for the short answer, if the sharer gets one


def instructed(messages: Messages, instruction: str) -> Messages:
    *earlier, last = messages
    return [*earlier, {**last, "content": f"{last['content']} {instruction}".rstrip()}]


def question_with(row: Row, frame: Frame, evidence: str) -> Messages:
    if not evidence:
        return [*row.history, {"role": "user", "content": row.question}]
    if row.history:
        return [*row.history, {"role": "user", "content": f"{evidence}\n\n{row.question}"}]
    return frame.fill(evidence, row.question)


class Scenes:
    def __init__(self, phrasings: Phrasings, rows: Sequence[Row], seed: int) -> None:
        self._phrasings, self._seed = phrasings, seed
        self._spare = [row.answers[0] for row in rows[:5000] if _lends_answer(row)]

    def __call__(self, posed: Posed) -> Scene:
        row, rng = posed.row, random.Random(f"{self._seed} scene {posed.row.question}")
        if row.kind == "evidence":
            return self._with_evidence(posed, *self._split(row, rng), rng)
        if _lends_answer(row) and rng.random() < 0.6:
            other = rng.choice(self._spare or [""])
            return self._with_evidence(posed, row.answers[0], other, rng)
        asked = posed.sharer_messages or posed.messages
        if row.kind == "chat" and rng.random() < 0.12:
            return Scene(posed, instructed(asked, rng.choice(self._phrasings.styles)), asked)
        return Scene(posed, asked)

    def _split(self, row: Row, rng: random.Random) -> tuple[str, str]:
        """Several paragraphs are dealt out whole, and a single one by sentences."""

        def joined(parts: Sequence[Paragraph]) -> str:
            titled = (f"{p.title}\n{p.text}" if p.title and titles else p.text for p in parts)
            return "\n\n".join(titled)

        titles, paragraphs = rng.random() < 0.3, needed_evidence(row)
        if len(paragraphs) > 1:
            paragraphs.sort(key=lambda p: not contains_answer(p.text, row.answers))
            return joined(paragraphs[::2]), joined(paragraphs[1::2])
        if not (halves := split_sentences(row, self._seed)):
            return joined(paragraphs), ""
        whole = rng.random() < 0.15 and len(paragraphs[0].text) < _SHORT_PASSAGE_CHARS
        return joined(paragraphs if whole else [halves.holder]), joined([halves.other])

    def _with_evidence(self, posed: Posed, holder: str, other: str, rng: random.Random) -> Scene:
        row, frame = posed.row, rng.choice(self._phrasings.evidence)
        asks_briefly = row.kind != "chat" and rng.random() < 0.55
        brief = rng.choice(self._phrasings.brief) if asks_briefly else ""
        informed, uninformed = (
            instructed(question_with(row, frame, evidence), brief)
            for evidence in (holder, other if rng.random() < 0.8 else "")
        )
        return Scene(posed, informed, uninformed, holder, other, brief)


def _lends_answer(row: Row) -> bool:
    return row.kind in ("chat", "question") and len(row.answers[0]) < _SHORT_ANSWER_CHARS
