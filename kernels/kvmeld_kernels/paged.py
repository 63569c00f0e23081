"""Attention over paged KV in PyTorch: the CPU's prefill path, and the twin of each Triton kernel.

One layer's `cache` is [pages, 2, kv_heads, page_size, head_dim]: keys, then values. A *slot* is
`page * page_size + offset`. Unwritten slots may hold anything, NaN included.
Queries, keys and values are [tokens, heads, head_dim].
"""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvmeld_kernels.rope import Rope, unrotate

_TILE_SCORES = 2**20  # for each query head of a group
_TILE_QUERIES = 256  # at most: half of the last square of scores is wasted


@dataclass(frozen=True, eq=False)
class Reads:
    """Which cached entries each query attends to. A query with an empty range gets zeros.

    Row `r` is one sequence: its queries are tokens `starts[r]` to `starts[r + 1]`, and token `t`
    reads entries `first[t]` to `last[t]` (half-open) of the pages `table[r]`. Within a row,
    `first` and `last` never decrease, and no query between two that read anything reads nothing.
    """

    table: Tensor  # [rows, pages]
    starts: Tensor  # [rows + 1]
    first: Tensor  # [tokens]
    last: Tensor  # [tokens]
    page_size: int
    most_queries: int  # in any one row

    def to(self, device: torch.device) -> "Reads":
        vectors = (v.to(device) for v in (self.table, self.starts, self.first, self.last))
        table, starts, first, last = vectors
        return Reads(table, starts, first, last, self.page_size, self.most_queries)

    @cached_property
    def tiles(self) -> list["Tile"]:
        """The queries that read anything, in runs whose scores stay in a CPU's cache."""
        starts, first, last = self.starts.tolist(), self.first.tolist(), self.last.tolist()
        size, tiles = self.page_size, []
        for pages, row_start, row_end in zip(self.table, starts, starts[1:], strict=False):
            reading = [t for t in range(row_start, row_end) if first[t] < last[t]]
            if not reading:
                continue
            step = min(max(_TILE_SCORES // last[reading[-1]], 1), _TILE_QUERIES)
            for start in range(reading[0], reading[-1] + 1, step):
                end = min(start + step, reading[-1] + 1)
                # Whole multiples of 16 entries let oneDNN reuse its kernels.
                stop = last[end - 1] + (first[start] - last[end - 1]) % 16
                entries = torch.arange(first[start], stop, device=pages.device)
                # Every query reads the entries before `ragged`.
                ragged = last[start] - first[start] if first[start] == first[end - 1] else 0
                low, high = self.first[start:end, None], self.last[start:end, None]
                unseen = (entries[ragged:] < low) | (entries[ragged:] >= high)
                written = entries.clamp(max=last[end - 1] - 1)
                slots = pages[written // size] * size + written % size
                tiles.append(
                    Tile(slice(start, end), slots, ragged, torch.where(unseen, -torch.inf, 0))
                )
        return tiles


class Tile(NamedTuple):
    tokens: slice
    slots: Tensor  # of every entry that one of them reads
    ragged: int
    bias: Tensor  # [tokens, entries from `ragged` on]: minus infinity where unseen


class Kernels(Protocol):
    """This module's functions, or their twins. `reads` is in whatever form they take."""

    def write_kv(self, cache: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None: ...

    def paged_attention(self, q: Tensor, cache: Tensor, reads: Any, scale: float, /) -> Tensor: ...

    def add_side_attention(
        self, out: Tensor, q: Tensor, rope: Rope, cache: Tensor, reads: Any, /
    ) -> Tensor: ...


def kernels_for(device: torch.device) -> Kernels:
    return import_module(f"{__name__}_triton" if device.type == "cuda" else __name__)


def write_kv(cache: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    page_size = cache.shape[3]
    cache[slots // page_size, :, :, slots % page_size] = torch.stack([k, v], dim=1)


def read_kv(cache: Tensor, slots: Tensor, heads: slice = slice(None)) -> Tensor:
    """Copy out [2, kv_heads, len(slots), head_dim]."""
    _, _, count, page_size, head_dim = cache.shape
    offsets = torch.arange(0, 2 * count * page_size, page_size, device=slots.device)
    vectors = slots // page_size * (2 * count * page_size) + slots % page_size
    vectors = vectors + offsets.view(2, count, 1)[:, heads]
    return (
        cache.view(-1, head_dim).index_select(0, vectors.flatten()).view(*vectors.shape, head_dim)
    )


def paged_attention(q: Tensor, cache: Tensor, reads: Reads, scale: float) -> Tensor:
    """Two matrix products for each tile, which on a CPU are faster than PyTorch's fused kernel."""
    out, kv_heads = q.new_zeros(q.shape), cache.shape[2]
    queries, results = (x.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3) for x in (q, out))
    for tokens, slots, ragged, bias in reads.tiles:
        step, bias = max(_TILE_SCORES // (len(bias) * len(slots)), 1), bias.to(q.dtype)
        for heads in (slice(head, head + step) for head in range(0, kv_heads, step)):
            k, v = read_kv(cache, slots, heads)
            own = queries[heads, :, tokens]  # [KV heads, their groups, tokens, head_dim]
            scores = torch.baddbmm(q.new_zeros(()), own.flatten(1, 2), k.mT, beta=0, alpha=scale)
            scores.unflatten(1, own.shape[1:3])[..., ragged:].add_(bias)
            results[heads, :, tokens] = (scores.softmax(-1) @ v).view(own.shape)
    return out


def add_side_attention(out: Tensor, q: Tensor, rope: Rope, cache: Tensor, reads: Reads) -> Tensor:
    """Add to `out` what the queries, without RoPE, read from a side memory. `out` is consumed."""
    return out + paged_attention(unrotate(q, rope), cache, reads, q.shape[-1] ** -0.5)
