"""One step's chunks as tensors, and what the attention hook does with them."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kvmeld.engines.embedded.pages import SCRATCH_PAGE
from kvmeld.engines.embedded.scheduler import Chunk
from kvmeld_kernels.hook import Decoder, call_layer
from kvmeld_kernels.paged import Reads
from kvmeld_kernels.rope import Rope


class Batch(NamedTuple):
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where each token's KV is written
    keep: Tensor  # the tokens whose logits are sampled
    reads: dict[int | None, Reads]  # by the layer's sliding window
    side: dict[int, Reads]  # by layer; empty if no chunk has a side memory
    depth: int  # no chunk needs a layer past these


def build_batch(
    chunks: Sequence[Chunk], decoder: Decoder, page_size: int, side_layers: list[int]
) -> Batch:
    def tensor(values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=np.int64)).to(decoder.device)

    def table(rows: list[list[int]]) -> Tensor:
        width = max(map(len, rows))
        return tensor([row + [SCRATCH_PAGE] * (width - len(row)) for row in rows])

    tokens = [(chunk.sequence, i) for chunk in chunks for i in range(chunk.start, chunk.end)]
    counts = [chunk.end - chunk.start for chunk in chunks]
    ends = list(accumulate(counts))
    starts, zeros = tensor([0, *ends]), tensor([0] * len(tokens))
    pages = table([chunk.sequence.pages for chunk in chunks])
    last = tensor([i + 1 for _, i in tokens])

    def reads(window: int | None) -> Reads:
        first = zeros
        if window:  # measured in positions, which may have gaps
            first = tensor([bisect_right(s.positions, s.positions[i] - window) for s, i in tokens])
        return Reads(pages, starts, first, last, page_size, max(counts))

    def side_reads(layer: int) -> Reads:
        spans = [s.pace.spans(layer, range(start, end), s.side_length) for s, start, end in chunks]
        low, high = (tensor([i for span in spans for i in span[edge]]) for edge in (0, 1))
        side_pages = table([chunk.sequence.side_pages for chunk in chunks])
        return Reads(side_pages, starts, low, high, page_size, max(counts))

    side: dict[int, Reads] = {}
    alike: dict[tuple[bool, ...], Reads] = {}
    for layer in side_layers if any(chunk.sequence.side_pages for chunk in chunks) else ():
        paced = tuple(layer in chunk.sequence.pace.layers for chunk in chunks)
        side[layer] = alike[paced] = alike.get(paced) or side_reads(layer)

    return Batch(
        ids=tensor([s.tokens[i] for s, i in tokens]),
        positions=tensor([s.positions[i] for s, i in tokens]),
        slots=tensor([s.pages[i // page_size] * page_size + i % page_size for s, i in tokens]),
        keep=tensor(
            [end - c.end + i for c, end in zip(chunks, ends, strict=True) for i in c.sampled]
        ),
        reads={window: reads(window) for window in set(decoder.windows)},
        side=side,
        depth=max(chunk.sequence.job.depth for chunk in chunks),
    )


def paged_layer(
    kernels: ModuleType,
    layer: nn.Module,
    hidden: Tensor,
    rope: Rope,
    cache: Tensor,
    slots: Tensor,
    reads: Any,
    side: Any,
) -> Tensor:
    """Run one layer over paged KV. `reads` and `side` are in the form that `kernels` takes."""

    def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        kernels.write_kv(cache, slots, k, v)
        out = kernels.paged_attention(q, cache, reads, options["scaling"])
        return out if side is None else kernels.add_side_attention(out, q, rope, cache, side)

    return call_layer(layer, hidden, rope, attend)
