"""Names for cached prefixes."""

import hashlib
from collections.abc import Sequence


def next_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names the prefix that continues `previous` with `tokens`."""
    return hashlib.sha256(previous + repr(list(tokens)).encode()).digest()
