"""Side attention in a rank: our kernels, on the tokens of vLLM's batch that have a side memory."""

import logging
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvmeld.engines.vllm.arena import indices, rope_at
from kvmeld.engines.vllm.instructions import PAGE_SIZE
from kvmeld_kernels import aot, paged_inductor
from kvmeld_kernels.aot import TYPICAL_ROWS
from kvmeld_kernels.paged import Kernels, Reads, kernels_for
from kvmeld_kernels.paged_inductor import Items

log = logging.getLogger("vllm.kvmeld")  # a rank sets up only vLLM's loggers


class SideStep(NamedTuple):
    tokens: Tensor  # their places in vLLM's batch
    positions: Tensor
    reads: Reads
    items: Items | None  # if the compiled decode step applies


class SideAttention:
    def __init__(self, device: torch.device) -> None:
        self._device, self._kernels = device, kernels_for(device)
        self._compiled: aot.Function | None = None
        self.plan = lru_cache(maxsize=2)(self._plan)  # unpaced layers repeat the last step's

    def compile(self, heads: int, table_dtype: torch.dtype, arena: Tensor) -> None:
        """Compile the decode step, for a CPU."""

        def run(inputs: list[Tensor]) -> list[Tensor]:
            output, q, table, cache, tokens, positions, *items = inputs
            return [_add(paged_inductor, output, q, table, cache, tokens, positions, Items(*items))]

        dim = arena.shape[-1]
        batch = aot.Input(arena.dtype, (2 * TYPICAL_ROWS, heads, dim), (0,))
        vector = aot.Input(torch.long, (TYPICAL_ROWS,), (0,))
        table, cache = aot.Input(table_dtype, (4096, dim), (0,)), paged_inductor.cache_input(arena)
        inputs = [
            batch,
            batch,
            table,
            cache,
            vector,
            vector,
            *paged_inductor.item_inputs(PAGE_SIZE),
        ]
        try:
            self._compiled = aot.compile_function(run, inputs)
        except aot.CompileError as error:
            log.warning("Side attention will run uncompiled, and more slowly: %s", error)

    def add(self, output: Tensor, q: Tensor, table: Tensor, cache: Tensor, step: SideStep) -> None:
        """Add, in place, what the step's tokens read from `cache`."""
        tokens, positions, reads, items = step
        if self._compiled and items and output.is_contiguous():
            self._compiled([output, q.contiguous(), table, cache, tokens, positions, *items])
        else:
            _add(self._kernels, output, q, table, cache, tokens, positions, reads)

    def _plan(self, *rows: Any) -> tuple[Reads, Items | None]:
        """Each row is a side memory's pages, and its readers' first and last entries."""
        width, counts = max(len(pages) for pages, _, _ in rows), [len(low) for _, low, _ in rows]
        table = indices(self._device, [[*p, *[p[0]] * (width - len(p))] for p, _, _ in rows])
        first, last = (indices(self._device, [i for row in rows for i in row[n]]) for n in (1, 2))
        starts = indices(self._device, [0, *accumulate(counts)])
        reads = Reads(table, starts, first, last, PAGE_SIZE, max(counts))
        decoding = self._compiled and max(counts) == 1
        return reads, paged_inductor.list_items(reads) if decoding else None


def _add(
    kernels: Kernels,
    output: Tensor,
    q: Tensor,
    table: Tensor,
    cache: Tensor,
    tokens: Tensor,
    positions: Tensor,
    reads: Any,
) -> Tensor:
    rope = rope_at(table, positions)
    output[tokens] = result = kernels.add_side_attention(
        output[tokens], q[tokens], rope, cache, reads
    )
    return result
