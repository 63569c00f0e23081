"""The error for input that its author can fix."""

from pydantic import ValidationError


class InputError(ValueError):
    """A file, name or setting is wrong. The message names the cause and needs no traceback."""


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, e["loc"])), e["msg"]])).replace(
            "Value error, ", ""
        )
        for e in error.errors()[:5]
    )
