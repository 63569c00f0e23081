"""Which part of a row's evidence holds its answer."""

import random
import re
from collections.abc import Iterable
from typing import NamedTuple

from kvmeld_adapters.data.row import Paragraph, Row

# An initial or a short title, as in "J. Smith" and "St. Louis", does not end a sentence.
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<=[.!?])\s+(?=[^\sa-z])|(?<=[。！？])|\n+"
)
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+")  # each Chinese character is a word


class Halves(NamedTuple):
    holder: Paragraph  # contains the answer
    other: Paragraph  # does not


def contains_answer(text: str, answers: Iterable[str]) -> bool:
    """Whether any answer is in the text as whole words, ignoring case, marks and articles."""
    said = _normalised(text)
    return any(wanted.strip() and wanted in said for wanted in map(_normalised, answers))


def sentences(text: str) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(text) if part.strip()]


def needed_evidence(row: Row) -> list[Paragraph]:
    """The row's paragraphs, less those that the data marks as distractors."""
    return [paragraph for paragraph in row.evidence if paragraph.gold] or list(row.evidence)


def split_sentences(row: Row, seed: int) -> Halves | None:
    """The one sentence that holds the answer, and a random one that does not.

    None if the answer is in no sentence, in several, or in the question.
    """
    parts = [
        paragraph._replace(text=sentence)
        for paragraph in needed_evidence(row)
        for sentence in sentences(paragraph.text)
    ]
    holders = [part for part in parts if contains_answer(part.text, row.answers)]
    others = [p for p in parts if not contains_answer(f"{p.title} {p.text}", row.answers)]
    if len(holders) != 1 or not others or contains_answer(row.question, row.answers):
        return None
    return Halves(holders[0], random.Random(f"{seed} {row.question}").choice(others))


def _normalised(text: str) -> str:
    words = _WORD.findall(text.casefold())
    return f" {' '.join([w for w in words if w not in ('a', 'an', 'the')] or words)} "
