"""A hooked model with its pool of KV pages: resume, side memory, forward pass and capture."""

from collections.abc import Collection
from types import ModuleType

import torch
from torch import Tensor

from kvmeld.engines.embedded.batch import Batch, paged_layer
from kvmeld.engines.embedded.scheduler import Sequence
from kvmeld_kernels.hook import Decoder
from kvmeld_kernels.paged import read_kv
from kvmeld_kernels.rope import Rope


class PagedModel:
    def __init__(
        self,
        decoder: Decoder,
        kernels: ModuleType,
        pages: int,
        page_size: int,
        side_layers: Collection[int],
    ) -> None:
        self.decoder, self.kernels, self.page_size = decoder, kernels, page_size
        self.side_layers = sorted(side_layers)
        layers, heads, head_dim = decoder.shape
        # Left unfilled, so that the system commits CPU memory only as pages are first used.
        shape = (pages, 2, heads, page_size, head_dim)
        self.pool = torch.empty(layers, *shape, dtype=decoder.dtype, device=decoder.device)
        self.caches = [self.pool[layer] for layer in range(layers)]

    def fill(self, sequence: Sequence) -> None:
        """Write what a job brings with it into its new pages."""
        resume, side = sequence.job.resume, sequence.job.side
        if resume is not None:
            slots = self._slots(sequence.pages, 0, resume.shape[2])
            size = self.page_size
            self.pool[:, slots // size, :, :, slots % size] = resume.movedim(2, 0)
        if side is not None:
            slots = self._slots(sequence.side_pages, 0, sequence.side_length)
            memory = side.spread(self.side_layers)
            for layer, (keys, values) in zip(self.side_layers, memory, strict=True):
                keys = self.decoder.norm_keys(layer, keys)
                self.kernels.write_kv(self.caches[layer], slots, keys, values)

    def forward(self, batch: Batch) -> Tensor:
        def run_layer(index: int, hidden: Tensor, rope: Rope) -> Tensor:
            if index >= batch.depth:
                return hidden
            layer, cache = self.decoder.layers[index], self.caches[index]
            reads = batch.reads[self.decoder.windows[index]]
            side = batch.side.get(index)
            return paged_layer(self.kernels, layer, hidden, rope, cache, batch.slots, reads, side)

        return self.decoder.forward(batch.ids, batch.positions, batch.keep, run_layer)

    def capture(self, sequence: Sequence) -> Tensor:
        """Copy out KV that the hook wrote while the job ran."""
        assert sequence.job.capture
        layers, start, rope = sequence.job.capture
        slots = self._slots(sequence.pages, start, sequence.computed)
        kv = self.pool.new_empty(len(layers), 2, len(slots), *self.decoder.shape[1:])
        for target, layer in zip(kv, layers, strict=True):
            target.copy_(read_kv(self.caches[layer], slots).transpose(1, 2))
        if not rope and len(slots):
            positions = torch.tensor(sequence.positions[start:], device=kv.device)
            self.decoder.unrotate_keys(kv, layers, positions)
        return kv

    def _slots(self, pages: list[int], start: int, end: int) -> Tensor:
        slots = torch.tensor(pages)[:, None] * self.page_size + torch.arange(self.page_size)
        return slots.flatten()[start:end].to(self.pool.device)
