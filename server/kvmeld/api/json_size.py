"""Measuring JSON without parsing it. What a body costs follows its values, not its bytes."""

from itertools import accumulate

from kvmeld.events import RequestError

MAX_DEPTH = 64
MAX_DIGITS = 400  # a double has up to 309, and converting a longer number takes quadratic time

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonMeter:
    """Refuses texts that are nested too deeply, or that together hold too many values."""

    def __init__(self, max_values: int) -> None:
        self._max_values, self._values = max_values, 0

    def add(self, text: bytes, param: str | None = None) -> None:
        """The text need not be valid JSON."""
        max_quotes = 4 * self._max_values + 2  # each value may be a string, and have a key
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = text.split(b'"', max_quotes + 1)
        outside_strings = b" ".join(parts[::2])
        self._values += sum(map(outside_strings.count, b",[{"))
        if self._values > self._max_values or len(parts) > max_quotes + 1:
            message = f"the request is over this server's limit of {self._max_values} JSON values"
            raise RequestError(message, param)
        brackets = outside_strings.translate(None, _NOT_BRACKETS)[: 2 * self._max_values]
        if max(accumulate(1 if b in b"[{" else -1 for b in brackets), default=0) > MAX_DEPTH:
            raise RequestError(f"JSON may be nested at most {MAX_DEPTH} levels deep", param)
        if b"0" * (MAX_DIGITS + 1) in outside_strings.translate(_DIGITS_TO_ZERO):
            raise RequestError(f"a number may have at most {MAX_DIGITS} digits", param)
