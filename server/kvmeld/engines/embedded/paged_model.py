"""A hooked model with its pool of KV pages: resume, side memory, forward pass and capture."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvmeld.engines.embedded.batch import Batch
from kvmeld.engines.embedded.scheduler import Sequence
from kvmeld_kernels.hook import Attend, Decoder, call_layer
from kvmeld_kernels.paged import Kernels
from kvmeld_kernels.rope import Rope

Layer = Callable[[Tensor, Rope, Attend], Tensor]

_WORTH_SKIPPING = 32  # tokens


class _Attended(Exception):
    """Ends a layer at its attention, with what that gave."""


def paged_attend(
    kernels: Kernels,
    rope: Rope,
    cache: Tensor,
    slots: Tensor,
    reads: Any,
    side: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """An `Attend`, once what precedes `q` is given. With no `reads`, it only writes."""
    kernels.write_kv(cache, slots, k, v)
    if reads is None:
        return q
    out = kernels.paged_attention(q, cache, reads, options["scaling"])
    return out if side is None else kernels.add_side_attention(out, q, rope, cache, side)


def _finish_only(keep: Tensor, layer: Layer, hidden: Tensor, rope: Rope, attend: Attend) -> Tensor:
    """Of the last layer, the tokens that are not sampled need only their KV."""

    def stop(*inputs: Any) -> Tensor:
        raise _Attended(attend(*inputs))

    try:
        return layer(hidden, rope, stop)
    except _Attended as attended:
        out = attended.args[0][keep]
    if not len(keep):
        return hidden
    own = layer(hidden[:, keep], (rope[0][:, keep], rope[1][:, keep]), lambda *_: out)
    return hidden.index_copy(1, keep, own)


class PagedModel:
    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        pages: int,
        page_size: int,
        side_layers: Collection[int],
    ) -> None:
        self.decoder, self.kernels, self.page_size = decoder, kernels, page_size
        self.side_layers = sorted(side_layers)
        self.layers: list[Layer] = [partial(call_layer, layer) for layer in decoder.layers]
        layers, heads, head_dim = decoder.shape
        # Left unfilled, so that the system commits CPU memory only as pages are first used.
        shape = (pages, 2, heads, page_size, head_dim)
        self.pool = torch.empty(layers, *shape, dtype=decoder.dtype, device=decoder.device)
        self.caches = [self.pool[layer] for layer in range(layers)]

    def copy_page(self, source: int, target: int) -> None:
        self.pool[:, target] = self.pool[:, source]

    def fill(self, sequence: Sequence) -> None:
        """Write what a job brings with it into its new pages."""
        resume, side = sequence.job.resume, sequence.job.side
        if resume is not None:
            for page, kv in zip(sequence.pages, resume.split(self.page_size, 2), strict=False):
                self.pool[:, page, :, :, : kv.shape[2]] = kv.transpose(2, 3)
        if side is not None:
            slots = self._slots(sequence.side_pages, 0, sequence.side_length)
            memory = side.spread(self.side_layers)
            for layer, (keys, values) in zip(self.side_layers, memory, strict=True):
                keys = self.decoder.norm_keys(layer, keys)
                self.kernels.write_kv(self.caches[layer], slots, keys, values)

    def forward(self, batch: Batch) -> Tensor:
        batch, windows = batch.to(self.decoder.device), self.decoder.windows
        kept = len(batch.keep)

        def run_layer(index: int, hidden: Tensor, rope: Rope) -> Tensor:
            if index >= batch.depth:
                return hidden
            last = index == batch.depth - 1
            reads = batch.reads[windows[index]] if kept or not last else None
            state = rope, self.caches[index], batch.slots, reads, batch.side.get(index)
            layer, attend = self.layers[index], partial(paged_attend, self.kernels, *state)
            if last and (not kept or len(batch.ids) - kept > _WORTH_SKIPPING):
                return _finish_only(batch.keep, layer, hidden, rope, attend)
            return layer(hidden, rope, attend)

        return self.decoder.forward(batch.ids, batch.positions, batch.keep, run_layer)

    def capture(self, sequence: Sequence) -> Tensor:
        """Copy out KV that the hook wrote while the job ran."""
        assert sequence.job.capture
        layers, start, rope = sequence.job.capture
        _, pages, _, heads, size, _ = self.pool.shape
        slots = self._slots(sequence.pages, start, sequence.computed)[:, None]
        rows = slots.new_tensor(layers).view(-1, 1, 1, 1) * pages + slots // size
        halves = torch.arange(2 * heads, device=slots.device).view(2, 1, heads)
        vectors = (rows * 2 * heads + halves) * size + slots % size
        kv = self.pool.flatten(0, -2).index_select(0, vectors.flatten()).unflatten(0, vectors.shape)
        if not rope and kv.numel():
            positions = torch.tensor(sequence.positions[start:], device=kv.device)
            self.decoder.unrotate_keys(kv, layers, positions)
        return kv

    def _slots(self, pages: list[int], start: int, end: int) -> Tensor:
        slots = torch.tensor(pages)[:, None] * self.page_size + torch.arange(self.page_size)
        return slots.flatten()[start:end].to(self.pool.device)
