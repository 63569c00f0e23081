"""A small model's step for one token on a CPU, where Python would cost as much as the weights.

Each layer is one call, with its attention and its products fused, on a dense copy of its weights.
What the model does before its layers is another, and what it does after them a third.
"""

from functools import cache, partial

import torch
from torch import Tensor, nn

from kvmeld.engines.embedded.batch import Batch
from kvmeld.engines.embedded.compiled import (
    for_each_kind,
    layer_inputs,
    weight_inputs,
    weights_from,
    weights_of,
)
from kvmeld.engines.embedded.paged_model import PagedModel, paged_attend
from kvmeld_kernels import aot, paged_inductor
from kvmeld_kernels.hook import Decoder, call_layer
from kvmeld_kernels.linear import RowProducts
from kvmeld_kernels.paged import Reads
from kvmeld_kernels.rope import Rope

_SMALL_BYTES = 2**29  # past this, the gain is not worth the copy
_ONE = aot.Input(torch.long, (1,))
_READS = aot.Input(torch.long, (13,), (0,)), _ONE, _ONE  # as `_pages_read` gives them


def is_small(decoder: Decoder) -> bool:
    return (
        sum(w.numel() * w.element_size() for w in weights_of(decoder.model).values())
        <= _SMALL_BYTES
    )


class OneTokenSteps:
    def __init__(self, model: PagedModel) -> None:
        self.model, layers = model, model.decoder.layers
        self._weights = [[w.to_dense() for w in weights_of(layer).values()] for layer in layers]
        self._ends = _Ends(model.decoder)
        self._plain = for_each_kind(layers, partial(_compile_layer, model, False))
        readers = [layers[index] for index in model.side_layers]
        sided = for_each_kind(readers, partial(_compile_layer, model, True))
        self._sided = dict(zip(model.side_layers, sided, strict=True))

    def __call__(self, batch: Batch) -> Tensor:
        model = self.model
        if batch.ids.shape[0] > 1 or not batch.keep.shape[0]:
            return model.forward(batch)
        pages_read = cache(_pages_read)  # layers share their reads
        hidden, ropes = self._ends.start(batch)
        for index, window in enumerate(model.decoder.windows):
            state = model.caches[index], batch.slots, *pages_read(batch.reads[window])
            inputs = [*self._weights[index], hidden, *ropes[index], *state]
            if index in batch.side:
                (hidden,) = self._sided[index]([*inputs, *pages_read(batch.side[index])])
            else:
                (hidden,) = self._plain[index](inputs)
        return self._ends.finish(batch, hidden)


class _Ends:
    """Both trace the model's whole forward pass, with its layers left out."""

    def __init__(self, decoder: Decoder) -> None:
        inner = {id(w) for layer in decoder.layers for w in weights_of(layer).values()}
        outer = {name: w for name, w in weights_of(decoder.model).items() if id(w) not in inner}
        self._weights = [weight.to_dense() for weight in outer.values()]

        def start(inputs: list[Tensor]) -> list[Tensor]:
            seen: list[tuple[Tensor, Rope]] = []

            def note(index: int, hidden: Tensor, rope: Rope) -> Tensor:
                seen.append((hidden, rope))
                return hidden

            with weights_from(decoder.model, inputs, outer) as (ids, positions, keep):
                decoder.forward(ids, positions, keep, note)
            ropes = {id(rope[0]): rope for _, rope in seen}
            self._rope_of = [2 * list(ropes).index(id(rope[0])) for _, rope in seen]
            return [seen[0][0], *(table for rope in ropes.values() for table in rope)]

        def finish(inputs: list[Tensor]) -> list[Tensor]:
            with weights_from(decoder.model, inputs, outer) as (*rest, hidden), RowProducts():
                ids, positions, keep = rest
                return [decoder.forward(ids, positions, keep, lambda *_: hidden)]

        inputs = [*weight_inputs(outer), _ONE, _ONE, _ONE]
        self._start = aot.compile_function(start, inputs)
        hidden = aot.Input(decoder.dtype, (1, 1, decoder.config.hidden_size))
        self._finish = aot.compile_function(finish, [*inputs, hidden])

    def start(self, batch: Batch) -> tuple[Tensor, list[list[Tensor]]]:
        """The first layer's input, and each layer's RoPE."""
        hidden, *tables = self._start([*self._weights, batch.ids, batch.positions, batch.keep])
        return hidden, [tables[index : index + 2] for index in self._rope_of]

    def finish(self, batch: Batch, hidden: Tensor) -> Tensor:
        return self._finish([*self._weights, batch.ids, batch.positions, batch.keep, hidden])[0]


def _pages_read(reads: Reads) -> tuple[Tensor, Tensor, Tensor]:
    """At least one page, even for a query that reads nothing."""
    first, last, size = int(reads.first), int(reads.last), reads.page_size
    start = min(first // size, reads.table.shape[1] - 1)
    return reads.table[0, start : max(-(-last // size), start + 1)], reads.first, reads.last


def _compile_layer(model: PagedModel, with_side: bool, layer: nn.Module) -> aot.Function:
    items = partial(paged_inductor.one_query_items, model.page_size)

    def run(inputs: list[Tensor]) -> list[Tensor]:
        with weights_from(layer, inputs) as (hidden, cos, sin, kv, slots, *rest), RowProducts():
            own, side = items(*rest[:3]), items(*rest[3:]) if with_side else None
            attend = partial(paged_attend, paged_inductor, (cos, sin), kv, slots, own, side)
            return [call_layer(layer, hidden, (cos, sin), attend)]

    state = paged_inductor.cache_input(model.caches[0]), _ONE, *_READS * (1 + with_side)
    return aot.compile_function(run, [*layer_inputs(model.decoder, layer, rows=1), *state])
