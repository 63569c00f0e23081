"""One step's chunks as tensors, on the host."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvmeld.engines.embedded.pages import SCRATCH_PAGE
from kvmeld.engines.embedded.scheduler import Chunk
from kvmeld_kernels.paged import Reads


class Batch(NamedTuple):
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where each token's KV is written
    keep: Tensor  # the tokens whose logits are sampled
    reads: dict[int | None, Reads]  # by the layer's sliding window
    side: dict[int, Reads]  # by layer; empty if no chunk has a side memory
    depth: int  # no chunk needs a layer past these

    def to(self, device: torch.device) -> "Batch":
        if self.ids.device == device:
            return self
        moved = cache(lambda reads: reads.to(device))
        ids, positions, slots, keep = (vector.to(device) for vector in self[:4])
        reads = {window: moved(each) for window, each in self.reads.items()}
        side = {layer: moved(each) for layer, each in self.side.items()}
        return Batch(ids, positions, slots, keep, reads, side, self.depth)


def build_batch(
    chunks: Sequence[Chunk], windows: set[int | None], page_size: int, side_layers: list[int]
) -> Batch:
    tokens = [(chunk.sequence, i) for chunk in chunks for i in range(chunk.start, chunk.end)]
    counts = [chunk.end - chunk.start for chunk in chunks]
    ends = list(accumulate(counts))
    starts, last = _tensor([0, *ends]), _tensor([i + 1 for _, i in tokens])
    pages = _table([chunk.sequence.pages for chunk in chunks])

    def reads(window: int | None) -> Reads:
        first = [0] * len(tokens)
        if window:  # measured in positions, which may have gaps
            first = [bisect_right(s.positions, s.positions[i] - window) for s, i in tokens]
        return Reads(pages, starts, _tensor(first), last, page_size, max(counts))

    def side_reads(layer: int) -> Reads:
        spans = [s.pace.spans(layer, range(start, end), s.side_length) for s, start, end in chunks]
        low, high = (_tensor([i for span in spans for i in span[edge]]) for edge in (0, 1))
        side_pages = _table([chunk.sequence.side_pages for chunk in chunks])
        return Reads(side_pages, starts, low, high, page_size, max(counts))

    side: dict[int, Reads] = {}
    alike: dict[tuple[bool, ...], Reads] = {}
    for layer in side_layers if any(chunk.sequence.side_pages for chunk in chunks) else ():
        paced = tuple(layer in chunk.sequence.pace.layers for chunk in chunks)
        side[layer] = alike[paced] = alike.get(paced) or side_reads(layer)

    return Batch(
        ids=_tensor([s.tokens[i] for s, i in tokens]),
        positions=_tensor([s.positions[i] for s, i in tokens]),
        slots=_tensor([s.pages[i // page_size] * page_size + i % page_size for s, i in tokens]),
        keep=_tensor(
            [end - c.end + i for c, end in zip(chunks, ends, strict=True) for i in c.sampled]
        ),
        reads={window: reads(window) for window in windows},
        side=side,
        depth=max(chunk.sequence.job.depth for chunk in chunks),
    )


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int64))


def _table(rows: list[list[int]]) -> Tensor:
    width = max(map(len, rows))
    return _tensor([row + [SCRATCH_PAGE] * (width - len(row)) for row in rows])
