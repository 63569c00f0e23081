"""What runs in each rank, inside vLLM's opaque attention operator, where no compiler sees it.

The hook finds its jobs' tokens by their cache slots, on the device. It therefore knows nothing of
vLLM's batch order, runner or KV layout, and reads nothing back to the host.
"""

from collections.abc import Callable
from functools import cached_property, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
import torch.multiprocessing
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from kvmeld.engines.vllm.arena import Shard, indices, rope_at
from kvmeld.engines.vllm.instructions import PAGE_SIZE, Region, Row
from kvmeld.engines.vllm.side import SideAttention, SideStep
from kvmeld_kernels.paged import kernels_for, read_kv
from kvmeld_kernels.rope import shift


class _Layer(NamedTuple):
    attention: Any
    k_norm: Any
    rope_table: Tensor  # [positions, head_dim]: half cos, half sin


def _find_layers(model: nn.Module) -> list[_Layer]:
    layers = {}
    for parent in model.modules():
        for attention in parent.children():
            if isinstance(attention, Attention):
                rope, k_norm = getattr(parent, "rotary_emb", None), getattr(parent, "k_norm", None)
                table = getattr(rope, "cos_sin_cache", None)
                if table is None or table.shape[1] != attention.head_size:
                    raise ValueError(f"{attention.layer_name} has no RoPE that spans each head")
                if attention.query_quant is not None:
                    raise ValueError("this kv_cache_dtype quantises queries before the hook")
                layers[extract_layer_index(attention.layer_name)] = _Layer(attention, k_norm, table)
    if not layers or sorted(layers) != list(range(len(layers))):
        raise ValueError("not every layer attends exactly once")
    return [layers[index] for index in sorted(layers)]


class Hook:
    def __init__(
        self, model: nn.Module, dtype: torch.dtype, device: torch.device, pages: int
    ) -> None:
        self.layers, self.device, self.kernels = _find_layers(model), device, kernels_for(device)
        attention = self.layers[0].attention
        shape = pages, 2, attention.num_kv_heads, PAGE_SIZE, attention.head_size
        self.arena = torch.full(shape, torch.nan, dtype=dtype, device=device).share_memory_()
        self.side_layers: list[int] = []
        self.side, self.tensor = SideAttention(device), partial(indices, device)
        self._step: _Step | None = None

    def install(self, side_layers: list[int], compile: bool) -> None:
        self.side_layers = side_layers
        for index, layer in enumerate(self.layers):
            impl = layer.attention.impl
            impl.forward = partial(self._forward, index, impl.forward)
        if side_layers and compile and self.device.type == "cpu":
            first = self.layers[0]
            self.side.compile(first.attention.num_heads, first.rope_table.dtype, self.arena)

    def share(self) -> bytes:
        """A pickled `Shard` whose tensors are handles: shared memory, or CUDA IPC."""
        copies = {id(layer.rope_table): layer.rope_table for layer in self.layers}
        self._tables = {key: table.clone() for key, table in copies.items()}
        tables = [self._tables[id(layer.rope_table)] for layer in self.layers]
        self.synchronize()
        return bytes(ForkingPickler.dumps(Shard(self.arena, tables)))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def begin(self, rows: list[Row]) -> None:
        self._step = _Step(self, rows) if rows else None
        for row in rows:
            if row.load:
                sources, slots = map(self.tensor, row.load)
                for index, layer in enumerate(self.layers):
                    keys, values = read_kv(self.arena[index:], sources).transpose(1, 2)
                    _cache(layer, keys, values, slots)
            if row.side and row.is_first:
                self._norm_keys(row.side)

    def _norm_keys(self, side: Region) -> None:
        for offset, index in enumerate(side.layers):
            if (norm := self.layers[index].k_norm) is not None:
                keys = self.arena[side.page + offset : side.pages.stop : len(side.layers), 0]
                keys.copy_(norm.forward_native(keys.contiguous()))

    def _forward(
        self,
        index: int,
        attend: Callable[..., Tensor],
        attention: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        output: Tensor,
        **kwargs: Any,
    ) -> Tensor:
        step, layer, own_q = self._step, self.layers[index], q
        if step is None:
            return attend(attention, q, k, v, *args, output=output, **kwargs)
        if step.lagging:
            tokens, lags, slots = step.lagging
            rope = rope_at(layer.rope_table, lags)
            q, k = (x.index_copy(0, tokens, shift(x[tokens], rope, -1)) for x in (q, k))
            _cache(layer, k[tokens], v[tokens], slots)
        for layers, (tokens, slots) in step.captures.items():
            if index in layers:
                cache = self.arena[layers.index(index) :]
                self.kernels.write_kv(
                    cache, slots, k.index_select(0, tokens), v.index_select(0, tokens)
                )
        result = attend(attention, q, k, v, *args, output=output, **kwargs)
        if index in self.side_layers and step.readers:
            cache = self.arena[self.side_layers.index(index) :]
            self.side.add(output, own_q, layer.rope_table, cache, step.side(index))
        return result


def _cache(layer: _Layer, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """Write to vLLM's own cache, through the backend that knows its layout."""
    attention = layer.attention
    k, v = k.contiguous(), v.contiguous()
    attention.impl.do_kv_cache_update(attention, k, v, attention.kv_cache, slots)


class _Step:
    """One step's rows as tensors. Each is built at the first layer that needs it."""

    def __init__(self, hook: Hook, rows: list[Row]) -> None:
        self.hook, self.rows = hook, rows
        self.readers = [(row, row.side) for row in rows if row.side]
        self._sides: dict[tuple[bool, ...], SideStep] = {}

    @cached_property
    def _sorted_slots(self) -> tuple[Tensor, Tensor]:
        name = self.hook.layers[0].attention.layer_name
        return get_forward_context().slot_mapping[name].long().sort()

    def find(self, slots: list[int]) -> Tensor:
        """The places in vLLM's batch of the tokens that it caches at `slots`."""
        ordered, places = self._sorted_slots
        return places[torch.searchsorted(ordered, self.hook.tensor(slots))]

    @cached_property
    def lagging(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """Tokens before a job's last gap, their lags, and their slots."""
        if not (slots := [slot for row in self.rows for slot in row.slots[: len(row.lags)]]):
            return None
        lags = [lag for row in self.rows for lag in row.lags]
        return self.find(slots), self.hook.tensor(lags), self.hook.tensor(slots)

    @cached_property
    def captures(self) -> dict[tuple[int, ...], tuple[Tensor, Tensor]]:
        """By set of layers: the tokens to capture, and their slots in the arena."""
        groups: dict[tuple[int, ...], tuple[list[int], list[int]]] = {}
        for row in self.rows:
            if region := row.capture:
                end = row.start + len(row.slots)
                if tokens := range(max(row.start, region.start), min(end, region.end)):
                    sources, targets = groups.setdefault(tuple(region.layers), ([], []))
                    sources += row.slots[tokens.start - row.start : tokens.stop - row.start]
                    targets += region.slots(tokens)
        return {key: (self.find(a), self.hook.tensor(b)) for key, (a, b) in groups.items()}

    @cached_property
    def _reading_tokens(self) -> tuple[Tensor, Tensor]:
        """Their places in vLLM's batch, and their positions."""
        positions = [row.start + i for row, _ in self.readers for i in range(len(row.slots))]
        slots = [slot for row, _ in self.readers for slot in row.slots]
        return self.find(slots), self.hook.tensor(positions)

    def side(self, layer: int) -> SideStep:
        paced = tuple(layer in row.pace.layers for row, _ in self.readers)
        if paced not in self._sides:
            shapes = []
            for row, side in self.readers:
                tokens = range(row.start, row.start + len(row.slots))
                shapes.append((side.pages, *map(tuple, row.pace.spans(layer, tokens, side.end))))
            self._sides[paced] = SideStep(*self._reading_tokens, *self.hook.side.plan(*shapes))
        return self._sides[paced]
