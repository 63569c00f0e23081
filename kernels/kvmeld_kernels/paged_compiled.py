"""The CPU's compiled kernels: Inductor's for a step's short rows, and PyTorch's for the rest."""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, takewhile

import torch
from torch import Tensor

from kvmeld_kernels import aot, paged, paged_inductor
from kvmeld_kernels.paged import Reads
from kvmeld_kernels.paged_inductor import Items
from kvmeld_kernels.rope import Rope, unrotate

_SHORT_ROW = 8  # queries


class CompiledKernels:
    """Implements `paged.Kernels`, for one model. It is fastest when short rows come first."""

    def __init__(self, cache: Tensor, heads: int) -> None:
        _, _, kv_heads, page_size, dim = cache.shape
        pages = paged_inductor.cache_input(cache)
        q, kv = (
            aot.Input(cache.dtype, (aot.TYPICAL_ROWS, n, dim), (0,)) for n in (heads, kv_heads)
        )
        slots, scale = aot.Input(torch.long, q.shape[:1], (0,)), aot.Input(torch.float32, ())
        self._write = aot.compile_function(_write, [pages, slots, kv, kv])
        self._attend = aot.compile_function(
            _attend, [q, pages, scale, *paged_inductor.item_inputs(page_size)]
        )
        self._split, self._scale = lru_cache(maxsize=4)(_split), lru_cache(torch.tensor)

    def write_kv(self, cache: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        self._write([cache, slots, k.contiguous(), v.contiguous()])

    def paged_attention(self, q: Tensor, cache: Tensor, reads: Reads, scale: float) -> Tensor:
        items, rest = self._split(reads)  # a step's layers share their reads
        if not items:
            return paged.paged_attention(q, cache, reads, scale)
        if not rest:
            return self._attend([q.contiguous(), cache, self._scale(scale), *items])[0]
        out, short = paged.paged_attention(q, cache, rest, scale), len(items.of_query)
        out[:short] = self._attend([q[:short].contiguous(), cache, self._scale(scale), *items])[0]
        return out

    def add_side_attention(
        self, out: Tensor, q: Tensor, rope: Rope, cache: Tensor, reads: Reads
    ) -> Tensor:
        return out.add_(self.paged_attention(unrotate(q, rope), cache, reads, q.shape[-1] ** -0.5))


def _write(inputs: list[Tensor]) -> list[Tensor]:
    paged.write_kv(*inputs)
    return [inputs[1][:1] + 1]  # compiled code must return something


def _attend(inputs: list[Tensor]) -> list[Tensor]:
    q, cache, scale, *items = inputs
    return [paged_inductor.paged_attention(q, cache, Items(*items), scale)]


def _split(reads: Reads) -> tuple[Items | None, Reads | None]:
    """The leading short rows, and the others."""
    spans = pairwise(reads.starts.tolist())
    rows = len(list(takewhile(lambda span: span[1] - span[0] <= _SHORT_ROW, spans)))
    short = replace(reads, table=reads.table[:rows], starts=reads.starts[: rows + 1])
    rest = replace(reads, table=reads.table[rows:], starts=reads.starts[rows:])
    return paged_inductor.list_items(short) if rows else None, rest if len(rest.table) else None
