"""A raw record that tracks which of its fields were read, and the parsing of single values."""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

_LIST_OR_OBJECT = re.compile(r"\[\s*(\]|[\[{\"'\d-].*\])|\{\s*[\"'].*\}", re.DOTALL)


class UnusableError(Exception):
    """A well-formed record that teaches nothing. The message completes "rows with ..."."""


class Record:
    """Fields by lower-case name. Each can be taken once, and the rest are reported as unused."""

    def __init__(self, fields: Any, prefix: str = "") -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"a row must be an object, not {type(fields).__name__}")
        self._fields = _unique([(str(name).strip().lower(), v) for name, v in fields.items()])
        self._unused = {name: v for name, v in self._fields.items() if not _is_empty(v)}
        self._prefix = prefix
        self._parts: list[Record] = []
        self.changes: set[str] = set()  # how its text was changed; each completes "rows with ..."

    @property
    def names(self) -> list[str]:
        return [name for name, value in self._fields.items() if value is not None]

    def has(self, *names: str) -> bool:
        """Whether any of these fields is present, even as an empty cell."""
        return any(self._fields.get(name) is not None for name in names)

    def is_list(self, name: str) -> bool:
        return isinstance(self._fields.get(name), list)

    def find(self, *names: str) -> str:
        """The first of these fields that is neither empty nor taken, or else ""."""
        return next((name for name in names if name in self._unused), "")

    def peek(self, name: str) -> Any:
        return self._unused.get(name, "")

    def take(self, *names: str) -> Any:
        """The value of the field that `find` gives, or else ""."""
        return self._unused.pop(name) if (name := self.find(*names)) else ""

    def part(self, fields: Any, name: str = "", inherit: Sequence[str] = ()) -> "Record":
        """A nested object, whose unused fields are reported with this record's."""
        part = Record(fields, f"{self._prefix}{name}." if name else self._prefix)
        for field in inherit:
            if not part.find(field) and not _is_empty(value := self._fields.get(field)):
                part._fields[field] = part._unused[field] = value
                self.take(field)
        self._parts.append(part)
        return part

    def discard(self) -> None:
        """A skipped record is reported as a whole, not field by field."""
        self._unused, self._parts = {}, []

    def unused(self) -> Iterator[str]:
        yield from (f"{self._prefix}{name}" for name in self._unused)
        for part in self._parts:
            yield from part.unused()


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"two fields are named {name}")
    return fields


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)  # pandas' empty cell
    return value is None or (isinstance(value, list | dict) and not value)


# Decimals stay text, so that the answer 1.10 does not become 1.1.
JSON_DECODER = json.JSONDecoder(strict=False, parse_float=str, object_pairs_hook=_unique)


def as_text(value: Any, what: str, keep_indent: bool = False) -> str:
    """The text without the whitespace around it, except for the indent of its first line.

    That is kept if the text has several lines, or with `keep_indent`. One space is no indent.
    """
    if _is_empty(value):
        return ""
    if isinstance(value, dict | list | tuple | bytes):
        raise ValueError(f"{what} must be text, not {type(value).__name__}")
    text = str(value).replace("\r\n", "\n").rstrip()
    text.encode()  # refuses lone surrogates
    body = text.lstrip()
    indent = text[: len(text) - len(body)].rpartition("\n")[2]
    return indent + body if indent != " " and (keep_indent or "\n" in body) else body


def join_texts(texts: Iterable[str], separator: str = "\n\n") -> str:
    """The texts that are not empty, each once."""
    return separator.join(dict.fromkeys(filter(None, texts)))


def parse_cell(value: Any) -> Any:
    """What a sheet's cell holds, if it spells a list or an object in JSON or in Python."""
    if not isinstance(value, str) or not _LIST_OR_OBJECT.fullmatch(text := value.strip()):
        return value
    with suppress(json.JSONDecodeError, RecursionError):
        return JSON_DECODER.decode(text)
    if re.search(r"\barray\(|'\s+'|'\s+\"|\"\s+'", text):
        raise ValueError(f"{text:.40} is a printed NumPy array: save the list as JSON")
    with suppress(ValueError, TypeError, SyntaxError, RecursionError):
        if isinstance(parsed := ast.literal_eval(text), list | dict):
            return parsed
    return value


def as_list(value: Any, what: str) -> list[Any]:
    if not isinstance(value := parse_cell(value), list):
        raise ValueError(f"{what} must be a list")
    return value
