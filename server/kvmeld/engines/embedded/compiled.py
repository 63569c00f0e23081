"""A model's layers as compiled code, on either side of attention.

The weights are inputs, so one layer's code runs every layer like it, and builds in seconds.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from kvmeld.engines.embedded.paged_model import Layer
from kvmeld_kernels import aot
from kvmeld_kernels.hook import Attend, Decoder, call_layer
from kvmeld_kernels.rope import Rope

T = TypeVar("T")


def compile_layers(decoder: Decoder) -> list[Layer]:
    halves = for_each_kind(decoder.layers, partial(_Halves, decoder))
    weights = (list(weights_of(layer).values()) for layer in decoder.layers)
    return [partial(code.run, own) for code, own in zip(halves, weights, strict=True)]


class _Halves:
    """Each half traces the layer's whole code, and Inductor drops what the half does not need."""

    def __init__(self, decoder: Decoder, layer: nn.Module) -> None:
        def before(inputs: list[Tensor]) -> list[Tensor]:
            found: list[Tensor] = []

            def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
                found.extend(x.contiguous() for x in (q, k, v))
                self._options, self._heads = {"scaling": options["scaling"]}, q.shape[1]
                return q

            with weights_from(layer, inputs) as (hidden, cos, sin):
                call_layer(layer, hidden, (cos, sin), attend)
            return found

        def after(inputs: list[Tensor]) -> list[Tensor]:
            with weights_from(layer, inputs) as (hidden, cos, sin, out):
                return [call_layer(layer, hidden, (cos, sin), lambda *_: out)]

        inputs = layer_inputs(decoder, layer, aot.TYPICAL_ROWS)
        self._before = aot.compile_function(before, inputs, decoder.device)
        shape = aot.TYPICAL_ROWS, self._heads, decoder.shape.head_dim
        inputs.append(aot.Input(decoder.dtype, shape, (0,)))
        self._after = aot.compile_function(after, inputs, decoder.device)

    def run(self, weights: list[Tensor], hidden: Tensor, rope: Rope, attend: Attend) -> Tensor:
        inputs = *weights, hidden.contiguous(), rope[0].contiguous(), rope[1].contiguous()
        q, k, v = self._before([*inputs])
        return self._after([*inputs, attend(q, k, v, self._options)])[0]


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def weight_inputs(weights: dict[str, Tensor]) -> list[aot.Input]:
    """Prepacked weights cannot be traced, so dense ones stand in for them."""
    return [aot.Input(weight.dtype, tuple(weight.shape)) for weight in weights.values()]


def layer_inputs(decoder: Decoder, layer: nn.Module, rows: int) -> list[aot.Input]:
    """Its weights, then hidden, cos and sin."""
    widths = decoder.config.hidden_size, *[decoder.shape.head_dim] * 2
    dense = (aot.Input(decoder.dtype, (1, rows, width), (1,) * (rows > 1)) for width in widths)
    return [*weight_inputs(weights_of(layer)), *dense]


@contextmanager
def weights_from(
    module: nn.Module, inputs: list[Tensor], names: Collection[str] = ()
) -> Iterator[list[Tensor]]:
    """Use the leading `inputs` as the module's weights, or as those named. Yields the others."""
    names = names or weights_of(module)
    with _reparametrize_module(module, dict(zip(names, inputs, strict=False))):
        yield inputs[len(names) :]


def for_each_kind(layers: list[nn.Module], make: Callable[[nn.Module], T]) -> list[T]:
    """`make` runs once for all the layers that differ only in their weights' values."""
    kinds = [_kind(layer) for layer in layers]
    made = {kind: make(layers[kinds.index(kind)]) for kind in dict.fromkeys(kinds)}
    return [made[kind] for kind in kinds]


def _kind(layer: nn.Module) -> str:
    settings = [
        (type(module), name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | None) and name != "layer_idx"
    ]
    return repr((settings, [(name, w.shape, w.dtype) for name, w in weights_of(layer).items()]))
