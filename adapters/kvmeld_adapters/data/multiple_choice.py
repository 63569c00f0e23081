"""A multiple-choice record's options, and which of them its answer means."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvmeld_adapters.data.record import Record, UnusableError, as_list, as_text, parse_cell
from kvmeld_adapters.data.row import LETTERS

_LETTER_COLUMN = re.compile(r"(?:(?:option|choice|answer)[ _-]?)?\(?([a-z])[).]?")
_NUMBER_COLUMN = re.compile(r"(?:option|choice)[ _-]?(\d+)")


class Options(NamedTuple):
    texts: tuple[str, ...]
    labels: Sequence[str] = ()  # in upper case; none for a plain list
    numeric: bool = False  # given as numbers, so that a numeric answer may be one of them


def read_options(record: Record, answer: Any) -> Options | None:
    """None for a free question, which may share a sheet with multiple-choice ones."""
    if given := parse_cell(record.take("choices", "options")):
        values, labels = _listed(record, given)
    elif columns := _columns(record):
        if not record.find(*columns.values()) and str(answer).strip().upper() not in columns:
            return None
        values, labels = [record.take(name) for name in columns.values()], list(columns)
    else:
        return None
    texts = [as_text(value, "a choice") for value in values]
    while texts and not texts[-1]:
        texts.pop()
    if not 2 <= len(texts) <= len(LETTERS):
        raise ValueError(f"a question needs 2 to {len(LETTERS)} choices, not {len(texts)}")
    names = [as_text(label, "a label").upper() for label in labels[: len(texts)]]
    if any(names) and len(set(names)) < len(texts):
        raise ValueError("each choice needs a label of its own")
    numeric = any(isinstance(value, int | float) for value in values)
    return Options(tuple(texts), names if any(names) else (), numeric)


def _listed(record: Record, given: Any) -> tuple[list[Any], list[Any]]:
    """The options and their labels, from a list of texts or objects, or from a mapping."""
    if isinstance(given, dict):
        if "text" not in given:
            return list(given.values()), list(given)
        columns = record.part(given, "choices")
        texts, labels = columns.take("text"), columns.take("label") or []
        return as_list(texts, "the choices"), as_list(labels, "the labels")
    options = as_list(given, "the choices")
    if not all(isinstance(option, dict) for option in options):
        return options, []
    parts = [record.part(option, "choices") for option in options]
    return [part.take("text") for part in parts], [part.take("label") for part in parts]


def _columns(record: Record) -> dict[str, str]:
    """The names of columns such as `A`, `Option B` or `choice_3`, by their labels in order."""
    numbers = [str(number) for number in range(len(LETTERS) + 1)]
    for pattern, labels in (
        (_LETTER_COLUMN, list(LETTERS)),
        (_NUMBER_COLUMN, numbers),
        (_NUMBER_COLUMN, numbers[1:]),
    ):
        found = {m[1].upper(): name for name in record.names if (m := pattern.fullmatch(name))}
        count = next((n for n, label in enumerate(labels) if label not in found), len(labels))
        if count >= 2:
            return {label: found[label] for label in labels[:count]}
    return {}


def correct_index(record: Record, options: Options, answer: Any, is_label: bool) -> int:
    """The option that `answer` means, or the one that MMLU-Redux puts in its place."""
    verdict = record.peek("error_type")
    if verdict in ("no_correct_answer", "expert"):
        raise UnusableError("no agreed answer")
    correct = _index(answer, options, is_label)
    if verdict != "wrong_groundtruth" or not record.find("correct_answer"):
        return correct
    record.take("error_type")
    record.changes.add("the answer replaced by correct_answer")
    fix = as_text(record.take("correct_answer"), "correct_answer")
    try:
        return _index(int(fix) if fix.isdecimal() else fix, Options(options.texts), False)
    except ValueError:
        raise UnusableError("no agreed answer") from None


def _index(answer: Any, options: Options, is_label: bool) -> int:
    """A label, a letter, the choice's text, or, among unlabelled choices, an index from 0."""
    if not (text := as_text(answer, "the answer")):
        raise UnusableError("no answer")
    choices, labels, numeric = options
    letters, label = list(LETTERS[: len(choices)]), text.strip("().").upper()
    named = [names.index(label) for names in (labels, letters) if label in names][:1]
    if named and is_label:
        return named[0]
    by_index = [i for i in range(len(choices)) if not labels and text in (str(i), f"{i}.0")]
    by_text = [choices.index(text)] if text in choices else []
    if not by_text and not (named and text.isupper()):  # "A" is the letter, beside an option "a"
        same = [choice for choice in choices if choice.casefold() == text.casefold()]
        by_text = [choices.index(choice) for choice in same]
    if not (isinstance(answer, str) or labels or numeric):
        by_text = []
    readings = {*named, *by_index, *by_text}
    if not readings:
        known = f"{', '.join(labels or letters)}{'' if labels else ', an index from 0'}"
        raise ValueError(f"the answer {text!r:.40} must be {known} or a choice's text")
    if len(readings) > 1 and not (named and choices[named[0]] == text):
        kind = "a letter" if label in letters else "a label" if named else "an index"
        why = f"is both {kind} and another option's text" if named or by_index else "fits several"
        meant = " or ".join(f"({letters[index]})" for index in sorted(readings))
        raise ValueError(f"the answer {text!r:.40} {why}: write {meant}")
    return named[0] if named else readings.pop()
