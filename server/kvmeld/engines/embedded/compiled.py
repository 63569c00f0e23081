"""Decode steps on the CPU: one layer is compiled ahead of time and runs every layer like it.

The weights are inputs of the compiled code, so the result is small, takes seconds to build
whatever the model's depth, and is cached on disk under a digest of its graph. It has no guards
and any batch size fits it, so nothing can compile later.
"""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from kvmeld.engines.embedded.batch import Batch, paged_layer
from kvmeld.engines.embedded.paged_model import PagedModel
from kvmeld_kernels import linear, paged_inductor
from kvmeld_kernels.paged_inductor import Items, list_items
from kvmeld_kernels.rope import Rope

_OPTIONS = {"assert_indirect_indexing": False, "cpp.dynamic_threads": True}


class CompiledDecode:
    def __init__(self, model: PagedModel) -> None:
        self.model = model
        self._weights = [list(_weights(layer).values()) for layer in model.decoder.layers]
        self._code: dict[tuple[int, bool], Callable[[list[Tensor]], list[Tensor]]] = {}
        by_kind = {}
        for index, layer in enumerate(model.decoder.layers):
            for side in {False, index in model.side_layers}:
                kind = _kind(layer), side
                if kind not in by_kind:
                    by_kind[kind] = _compile(model, layer, side)
                self._code[index, side] = by_kind[kind]

    def __call__(self, batch: Batch) -> Tensor:
        model = self.model
        items = {window: list_items(reads) for window, reads in batch.reads.items()}
        side_items = list_items(batch.side) if batch.side else ()

        def run_layer(index: int, hidden: Tensor, rope: Rope) -> Tensor:
            if index >= batch.depth:
                return hidden
            side = side_items if index in model.side_layers else ()
            state = model.caches[index], batch.slots, *items[model.decoder.windows[index]], *side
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


class _LayerFunction(nn.Module):
    """A layer as a function of a flat list: its weights, then what `CompiledDecode` passes."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.names = list(_weights(layer))
        self.get_layer = lambda: layer  # not a submodule, whose weights would be baked in

    def forward(self, inputs: list[Tensor]) -> Tensor:
        layer, count = self.get_layer(), len(self.names)
        hidden, cos, sin, kv, slots, *rest = inputs[count:]
        items, side = Items(*rest[:4]), Items(*rest[4:]) if rest[4:] else None
        with _reparametrize_module(layer, dict(zip(self.names, inputs[:count], strict=True))):
            return paged_layer(paged_inductor, layer, hidden, (cos, sin), kv, slots, items, side)


def _compile(model: PagedModel, layer: nn.Module, side: bool) -> Any:
    decoder, rows, count = model.decoder, 4, 50
    _, heads, head_dim = decoder.shape
    inputs: list[Tensor] = []
    dynamic: list[dict[int, Any]] = []

    def example(dtype: torch.dtype, *shape: int, varies: tuple[int, ...] = ()) -> None:
        inputs.append(torch.empty(shape, dtype=dtype))
        dynamic.append(dict.fromkeys(varies, torch.export.Dim.DYNAMIC))

    for weight in _weights(layer).values():  # dense stand-ins: prepacked weights cannot be traced
        example(weight.dtype, *weight.shape)
    for width in (decoder.config.hidden_size, head_dim, head_dim):
        example(decoder.dtype, 1, rows, width, varies=(1,))
    example(decoder.dtype, 64, 2, heads, model.page_size, head_dim, varies=(0,))
    example(torch.long, rows, varies=(0,))
    for _ in range(1 + side):
        example(torch.long, count, varies=(0,))
        example(torch.long, count, varies=(0,))
        example(torch.bool, count, model.page_size, varies=(0,))
        example(torch.long, rows, 13, varies=(0, 1))

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.export.export(_LayerFunction(layer), (inputs,), dynamic_shapes=(dynamic,))
        path = _cache_path(program.graph_module.code, [(x.shape, x.dtype) for x in inputs])
        if not path.exists():
            linear.teach_inductor()
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                built = torch._inductor.aoti_compile_and_package(
                    program, package_path=f"{scratch}/layer.pt2", inductor_configs=dict(_OPTIONS)
                )
                Path(built).replace(path)
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).boxed_run


def _cache_path(*graph: object) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvmeld"
    root.mkdir(parents=True, exist_ok=True)
    key = repr((graph, _OPTIONS, torch.__version__, sorted(torch.cpu.get_capabilities().items())))
    return root / f"layer-{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt2"
