"""Decode steps on CUDA: the whole forward pass is recorded once for each of a few batch sizes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvmeld.engines.embedded.batch import Batch
from kvmeld.engines.embedded.paged_model import PagedModel
from kvmeld.engines.embedded.pages import SCRATCH_PAGE
from kvmeld_kernels.paged import Reads

Step = Callable[[], Tensor]


def cuda_recorder() -> Callable[[Step], Step]:
    """Return a function that records steps as CUDA graphs, all in one memory pool."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(step: Step) -> Step:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles kernels and creates cuBLAS's workspace, which recording forbids
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay

    return record


class GraphedDecode:
    """Copies each batch into fixed buffers and replays the smallest graph that holds it.

    Rows past the batch read nothing and write to the scratch page.
    """

    def __init__(
        self, model: PagedModel, most_rows: int, most_pages: int, record: Callable[[Step], Step]
    ) -> None:
        self.model = model
        zeros = partial(torch.zeros, dtype=torch.long, device=model.decoder.device)
        self.windows = list(set(model.decoder.windows))
        self.vectors = zeros(
            4 + len(self.windows), most_rows
        )  # ids, positions, slots, last, firsts
        self.side_spans = zeros(len(model.side_layers), 2, most_rows)
        self.tables = zeros(2, most_rows, most_pages)
        self.starts = torch.arange(most_rows + 1, device=model.decoder.device)
        sizes = {1, 2, 4, 8, *range(16, most_rows, 16), most_rows}
        self.steps = {  # largest first, so that the rest reuse its memory
            rows: record(partial(self._forward, rows))
            for rows in sorted(sizes, reverse=True)
            if rows <= most_rows
        }

    def __call__(self, batch: Batch) -> Tensor:
        rows, own = len(batch.ids), batch.reads[self.windows[0]]
        firsts = (batch.reads[window].first for window in self.windows)
        self.vectors.fill_(SCRATCH_PAGE)
        self.vectors[:, :rows] = torch.stack(
            [batch.ids, batch.positions, batch.slots, own.last, *firsts]
        )
        self.tables[0, :rows, : own.table.shape[1]] = own.table
        self.side_spans.zero_()
        if sides := list(batch.side.values()):
            spans = torch.stack([edge for side in sides for edge in (side.first, side.last)])
            self.side_spans[:, :, :rows] = spans.view(len(sides), 2, rows)
            self.tables[1, :rows, : sides[0].table.shape[1]] = sides[0].table
        return self.steps[min(size for size in self.steps if size >= rows)]()[batch.keep]

    def _forward(self, rows: int) -> Tensor:
        ids, positions, slots, last, *firsts = self.vectors[:, :rows]
        table, side_table = self.tables[:, :rows]
        starts, page_size = self.starts[: rows + 1], self.model.page_size
        reads = {
            window: Reads(table, starts, first, last, page_size, 1)
            for window, first in zip(self.windows, firsts, strict=True)
        }
        side = {
            layer: Reads(side_table, starts, low[:rows], high[:rows], page_size, 1)
            for layer, (low, high) in zip(self.model.side_layers, self.side_spans, strict=True)
        }
        depth = len(self.model.caches)
        return self.model.forward(Batch(ids, positions, slots, starts[:rows], reads, side, depth))
