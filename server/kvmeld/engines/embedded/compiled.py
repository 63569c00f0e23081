"""Decode steps on the CPU: one layer is compiled ahead of time and runs every layer like it.

The weights are inputs of the compiled code, so it takes seconds to build at any depth.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from kvmeld.engines.embedded.batch import Batch, paged_layer
from kvmeld.engines.embedded.paged_model import PagedModel
from kvmeld_kernels import aot, paged_inductor
from kvmeld_kernels.paged_inductor import TYPICAL_ROWS, Items, item_inputs, list_items
from kvmeld_kernels.rope import Rope


class CompiledDecode:
    def __init__(self, model: PagedModel) -> None:
        self.model = model
        self._weights = [list(_weights(layer).values()) for layer in model.decoder.layers]
        self._code: dict[tuple[int, bool], aot.Function] = {}
        by_kind = {}
        for index, layer in enumerate(model.decoder.layers):
            for side in {False, index in model.side_layers}:
                kind = _kind(layer), side
                if kind not in by_kind:
                    by_kind[kind] = _compile(model, layer, side)
                self._code[index, side] = by_kind[kind]

    def __call__(self, batch: Batch) -> Tensor:
        model = self.model
        items = cache(list_items)  # layers share their reads

        def run_layer(index: int, hidden: Tensor, rope: Rope) -> Tensor:
            if index >= batch.depth:
                return hidden
            side = items(batch.side[index]) if index in batch.side else ()
            own = items(batch.reads[model.decoder.windows[index]])
            state = model.caches[index], batch.slots, *own, *side
            dense = (x.contiguous() for x in (hidden, *rope))
            return self._code[index, bool(side)]([*self._weights[index], *dense, *state])[0]

        return model.decoder.forward(batch.ids, batch.positions, batch.keep, run_layer)


def _weights(layer: nn.Module) -> dict[str, Tensor]:
    return {name: w.detach() for name, w in (*layer.named_parameters(), *layer.named_buffers())}


def _kind(layer: nn.Module) -> str:
    """Equal for layers that differ only in their weights' values."""
    settings = [
        (type(module), name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | None) and name != "layer_idx"
    ]
    return repr((settings, [(name, w.shape, w.dtype) for name, w in _weights(layer).items()]))


def _compile(model: PagedModel, layer: nn.Module, with_side: bool) -> aot.Function:
    weights, dtype = _weights(layer), model.decoder.dtype

    def run(inputs: list[Tensor]) -> list[Tensor]:
        hidden, cos, sin, kv, slots, *rest = inputs[len(weights) :]
        items, side = Items(*rest[:4]), Items(*rest[4:]) if with_side else None
        with _reparametrize_module(layer, dict(zip(weights, inputs, strict=False))):
            return [paged_layer(paged_inductor, layer, hidden, (cos, sin), kv, slots, items, side)]

    widths = model.decoder.config.hidden_size, *[model.decoder.shape.head_dim] * 2
    return aot.compile_function(
        run,
        [  # prepacked weights cannot be traced, so dense ones stand in for them
            *(aot.Input(weight.dtype, tuple(weight.shape)) for weight in weights.values()),
            *(aot.Input(dtype, (1, TYPICAL_ROWS, width), (1,)) for width in widths),
            paged_inductor.cache_input(model.caches[0]),
            aot.Input(torch.long, (TYPICAL_ROWS,), (0,)),
            *item_inputs(model.page_size) * (1 + with_side),
        ],
    )
