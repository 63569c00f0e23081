"""One row of data, whatever shape it came in."""

import re
import unicodedata
from string import ascii_uppercase
from typing import Literal, NamedTuple

from kvmeld_adapters.chat import Messages

Kind = Literal["chat", "question", "choice", "evidence", "math"]

LETTERS = ascii_uppercase


class Paragraph(NamedTuple):
    text: str
    title: str = ""
    gold: bool | None = None  # whether the answer needs it, if the data says


class Row(NamedTuple):
    kind: Kind
    question: str  # the last user turn
    answers: tuple[str, ...]  # any is right; the first is taught. A choice's is its text.
    history: Messages = ()  # the turns before the question
    choices: tuple[str, ...] = ()
    correct: int = 0  # among the choices
    evidence: tuple[Paragraph, ...] = ()
    solution: str = ""  # the working that leads to a math answer
    task: str = ""  # LongBench's or the split test, which decides the metric
    classes: tuple[str, ...] = ()  # of a LongBench classification


def folded(text: str) -> str:
    """For comparing questions: without case, punctuation or differences of spacing."""
    return " ".join(re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold()))
