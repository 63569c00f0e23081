"""Attention over paged KV in PyTorch: the CPU's prefill path, and the twin of each Triton kernel.

One layer's `cache` is [pages, 2, kv_heads, page_size, head_dim]: keys, then values. A *slot* is
`page * page_size + offset`. Unwritten slots may hold anything, NaN included.
Queries, keys and values are [tokens, heads, head_dim].
"""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from kvmeld_kernels.attention import attention
from kvmeld_kernels.rope import Rope, unrotate


@dataclass(frozen=True, eq=False)
class Reads:
    """Which cached entries each query attends to. A query with an empty range gets zeros.

    Row `r` is one sequence: its queries are tokens `starts[r]` to `starts[r + 1]`, and token `t`
    reads entries `first[t]` to `last[t]` (half-open) of the pages `table[r]`. Within a row,
    `first` and `last` never decrease.
    """

    table: Tensor  # [rows, pages]
    starts: Tensor  # [rows + 1]
    first: Tensor  # [tokens]
    last: Tensor  # [tokens]
    page_size: int
    most_queries: int  # in any one row

    @cached_property
    def rows(self) -> list[tuple[slice, Tensor, Tensor | None]]:
        """For each row that reads anything: its tokens, the slots it reads, and its mask."""
        starts, first, last = self.starts.tolist(), self.first.tolist(), self.last.tolist()
        rows = []
        for pages, start, end in zip(self.table, starts, starts[1:], strict=False):
            if start == end or first[start] == last[end - 1]:
                continue
            entries = torch.arange(first[start], last[end - 1], device=pages.device)
            slots = pages[entries // self.page_size] * self.page_size + entries % self.page_size
            mask = None
            if (first[start], last[start]) != (first[end - 1], last[end - 1]):
                low, high = self.first[start:end, None], self.last[start:end, None]
                mask = (entries >= low) & (entries < high)
            rows.append((slice(start, end), slots, mask))
        return rows


def kernels_for(device: torch.device) -> ModuleType:
    """This module or its Triton twin: `write_kv`, `paged_attention`, `add_side_attention`."""
    return import_module(f"{__name__}_triton" if device.type == "cuda" else __name__)


def write_kv(cache: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    page_size = cache.shape[3]
    cache[slots // page_size, :, :, slots % page_size] = torch.stack([k, v], dim=1)


def read_kv(cache: Tensor, slots: Tensor) -> Tensor:
    """Copy out [2, kv_heads, len(slots), head_dim]."""
    _, _, heads, page_size, head_dim = cache.shape
    vectors = slots // page_size * (2 * heads * page_size) + slots % page_size
    vectors = vectors + torch.arange(2 * heads, device=slots.device)[:, None] * page_size
    kv = cache.view(-1, head_dim).index_select(0, vectors.flatten())
    return kv.view(2, heads, len(slots), head_dim)


def paged_attention(q: Tensor, cache: Tensor, reads: Reads, scale: float) -> Tensor:
    out = q.new_zeros(q.shape)
    for tokens, slots, mask in reads.rows:
        k, v = read_kv(cache, slots)[:, None]
        read = attention(q[None, tokens].transpose(1, 2), k, v, mask, scale)
        out[tokens] = read[0].transpose(0, 1)
    return out


def add_side_attention(out: Tensor, q: Tensor, rope: Rope, cache: Tensor, reads: Reads) -> Tensor:
    """Add to `out` what the queries, without RoPE, read from a side memory. `out` is consumed."""
    return out + paged_attention(unrotate(q, rope), cache, reads, q.shape[-1] ** -0.5)
