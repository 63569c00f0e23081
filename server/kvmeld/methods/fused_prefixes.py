"""Fused KV from earlier prompts. Without alignment, a token's depends only on those up to it."""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, takewhile

from torch import Tensor

from kvmeld.engines.budget import Budget
from kvmeld.engines.prefixes import next_key

_BLOCK = 16  # tokens
_ARENA_SHARE = 0.25


class FusedPrefixes:
    """It lives in arena room that no request has reserved. An `owner` is a scope and a pair."""

    def __init__(self, arena: Budget, most_tokens: int = sys.maxsize) -> None:
        self._arena, self._most_blocks, self.bytes = arena, most_tokens // _BLOCK, 0
        self._blocks: OrderedDict[bytes, Tensor] = OrderedDict()  # the first is evicted first

    def find(self, owner: object, ids: Sequence[int]) -> list[Tensor]:
        """The KV of as many leading `ids` as are known, in parts."""
        known = takewhile(self._blocks.__contains__, _keys(owner, ids))
        return [self._blocks[key] for key in known]

    def keep(self, owner: object, ids: Sequence[int], kv: Tensor) -> None:
        keys = _keys(owner, ids)[: self._room // (kv[:, :, :1].nbytes * _BLOCK)]
        for index, key in reversed(list(enumerate(keys))):  # a prefix outlives what follows it
            if key not in self._blocks:
                self._blocks[key] = kv[:, :, index * _BLOCK : (index + 1) * _BLOCK].clone()
                self.bytes += self._blocks[key].nbytes
            self._blocks.move_to_end(key)
        self.trim()

    def trim(self) -> None:
        while self.bytes > self._room or len(self._blocks) > self._most_blocks:
            self.bytes -= self._blocks.popitem(last=False)[1].nbytes

    @property
    def _room(self) -> int:
        return min(int(self._arena.total * _ARENA_SHARE), self._arena.total - self._arena.used)


def _keys(owner: object, ids: Sequence[int]) -> list[bytes]:
    blocks = (ids[end - _BLOCK : end] for end in range(_BLOCK, len(ids) + 1, _BLOCK))
    return list(accumulate(blocks, next_key, initial=repr(owner).encode()))[1:]
