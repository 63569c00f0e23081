"""Which option a model's text names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kvmeld_adapters.data.row import LETTERS

_LETTER = r"\b(?P<letter>[{letters}])\b(?!['’-]\w)"
_NOT_A_WORD = r"(?![AI] (?!is\b|because\b)[a-z])"  # as in "A plant needs light"
_PATTERNS = (
    r"(?i:answer|option|choice|答案)(?i:\W|is|would|be|option|letter|是|为){{0,24}}?",
    r"^\W*",
)


class Named(NamedTuple):
    choice: int
    letter_at: int | None  # in the text; None: it is named by its own words


def find_choice(text: str, choices: Sequence[str]) -> Named | None:
    """A letter after a cue, else an opening letter, else an option's words, else any letter."""
    letters = LETTERS[: len(choices)]
    letter = _NOT_A_WORD + _LETTER.format(letters=letters)
    for lead in _PATTERNS:
        if match := re.search(lead.format() + letter, text, re.ASCII):
            return Named(letters.index(match["letter"]), match.start("letter"))
    conclusion = re.split(r"(?i)answer(?: is\b|:)", text)[-1].casefold()
    spelled = [
        (match.start(), -len(choice), index)
        for index, choice in enumerate(choices)
        if (words := choice.casefold().rstrip("."))
        and (match := re.search(rf"(?<!\w){re.escape(words)}(?!\w)", conclusion, re.ASCII))
    ]
    if spelled:
        return Named(min(spelled)[2], None)
    if matches := list(re.finditer(letter, text, re.ASCII)):
        return Named(letters.index(matches[-1]["letter"]), matches[-1].start("letter"))
    return None
