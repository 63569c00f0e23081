"""The error for input that its author can fix, and errors as single lines."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails


class InputError(ValueError):
    """A file, name or setting is wrong. The message names the cause and needs no traceback."""


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line."""
    return "; ".join(map(_finding, error.errors()[:5]))


def _finding(error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "string_type" and isinstance(error["input"], int | float):
        message += " (put it in quotes)"
    return ": ".join(filter(None, [".".join(map(str, error["loc"])), message]))


def describe(error: BaseException) -> str:
    """An error's message on one line, with its type unless it is about input or a file."""
    message = " ".join(filter(None, map(str.strip, str(error).splitlines())))
    if isinstance(error, InputError | OSError):
        return message
    return ": ".join(filter(None, [type(error).__name__, message]))
