"""Steps on CUDA: the whole forward pass is recorded once for each of a few sizes of batch."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvmeld.engines.embedded.batch import Batch
from kvmeld.engines.embedded.paged_model import PagedModel
from kvmeld.engines.embedded.pages import SCRATCH_PAGE
from kvmeld.engines.embedded.scheduler import STEP_GUESSES
from kvmeld_kernels.paged import Reads

Step = Callable[[], object]
Record = Callable[[Step], Step]


def cuda_recorder() -> Record:
    """Return a function that records steps as CUDA graphs, all in one memory pool."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(step: Step) -> Step:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles kernels and creates cuBLAS's workspace, which recording forbids
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            step()
        return graph.replay

    return record


class Size(NamedTuple):
    tokens: int
    most_queries: int  # in one row: 1 for decoding


def graph_sizes(most_rows: int, step_tokens: int) -> list[Size]:
    decoding = {1, 2, 4, 8, *range(16, most_rows, 16), most_rows}
    mixed = {8, 16, 32, *range(64, 256, 64), *range(256, 1024, 128), step_tokens}
    mixed |= {*range(1024, step_tokens, 256)}
    sizes = [Size(rows, 1) for rows in decoding if rows <= most_rows]
    return sorted({*sizes, *(Size(n, n) for n in mixed if n <= step_tokens)})


class GraphedSteps:
    """Copies each batch into fixed buffers, and replays the smallest graph that holds it.

    Tokens past the batch belong to no row, and write to the scratch page.
    """

    def __init__(
        self, model: PagedModel, most_rows: int, step_tokens: int, most_pages: int, record: Record
    ) -> None:
        self.model, self.most_rows, device = model, most_rows, model.decoder.device
        self.windows = list(set(model.decoder.windows))
        most_tokens = step_tokens + STEP_GUESSES
        # Ids, positions, slots, keep, starts, last, each window's first, and the side spans.
        self._count = 6 + len(self.windows) + 2 * len(model.side_layers)
        zeros = partial(torch.zeros, dtype=torch.long, device=device)
        self._buffer = zeros(math.prod(self._shape(most_tokens)))
        self._tables = zeros(2, most_rows, most_pages)
        self._logits = model.pool.new_empty(
            most_rows + STEP_GUESSES, model.decoder.config.vocab_size
        )
        self.steps = {  # largest first, so that the rest reuse its memory
            size: record(partial(self._forward, size))
            for size in reversed(graph_sizes(min(most_rows, step_tokens), most_tokens))
        }

    def __call__(self, batch: Batch) -> Tensor:
        """The logits last until the next step."""
        own, sides = batch.reads[self.windows[0]], list(batch.side.values())
        size = min(
            s
            for s in self.steps
            if s.tokens >= len(batch.ids) and s.most_queries >= own.most_queries
        )
        firsts = (batch.reads[window].first for window in self.windows)
        spans = (edge for side in sides for edge in (side.first, side.last))
        staged = torch.full(self._shape(size.tokens), SCRATCH_PAGE)
        staged[4] = len(batch.ids)  # the rows past the batch are empty
        vectors = *batch[:4], own.starts, own.last, *firsts, *spans
        for target, vector in zip(staged.numpy(), vectors, strict=False):
            target[: len(vector)] = vector.numpy()
        self._vectors(size).copy_(staged)
        for table, reads in zip(self._tables, (own, *sides), strict=False):
            table[: len(reads.table), : reads.table.shape[1]] = reads.table
        self.steps[size]()
        return self._logits[: len(batch.keep)]

    def _shape(self, tokens: int) -> tuple[int, int]:
        return self._count, tokens + 2 - tokens % 2  # room for `starts`, and rows of 16 bytes

    def _vectors(self, size: Size) -> Tensor:
        shape = self._shape(size.tokens)
        return self._buffer[: math.prod(shape)].view(shape)

    def _forward(self, size: Size) -> None:
        model, vectors, rows = self.model, self._vectors(size), min(size.tokens, self.most_rows)
        ids, positions, slots, keep, _, last, *rest = vectors[:, : size.tokens]

        def reads(table: Tensor, first: Tensor, last: Tensor) -> Reads:
            starts = vectors[4, : rows + 1]
            return Reads(table[:rows], starts, first, last, model.page_size, size.most_queries)

        edges = iter(rest)
        own = {window: reads(self._tables[0], next(edges), last) for window in self.windows}
        side = {i: reads(self._tables[1], next(edges), next(edges)) for i in model.side_layers}
        keep = keep[: len(self._logits)]
        batch = Batch(ids, positions, slots, keep, own, side, len(model.caches))
        self._logits[: len(keep)] = model.forward(batch)
