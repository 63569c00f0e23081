"""The Draft-KV authors' format: one training checkpoint, usually `best.pt`."""

from pathlib import Path

import torch
from pydantic import BaseModel, Field, NonNegativeInt
from torch import Tensor

from kvmeld_adapters.checkpoints import native
from kvmeld_adapters.checkpoints.pickles import read_pickle
from kvmeld_adapters.config import BridgeConfig, ModelSpec
from kvmeld_adapters.errors import InputError

BEST = "best.pt"


class _State(BaseModel, arbitrary_types_allowed=True):
    projection: dict[str, Tensor] = Field(min_length=1)
    gate_logits: dict[str, Tensor] = Field(min_length=1)


class _Checkpoint(BaseModel):
    layer_mapping: dict[NonNegativeInt, NonNegativeInt]
    communication_state: _State
    receiver: str | None = None
    sharer: str | None = None


def read(path: Path) -> native.Adapter:
    checkpoint = _Checkpoint.model_validate(read_pickle(path))
    maps, gates = (tensors for _, tensors in checkpoint.communication_state)
    map_shape, gate_shape = (next(iter(tensors.values())).shape for tensors in (maps, gates))
    if len(map_shape) != 2 or len(gate_shape) != 1:
        raise InputError(f"{path.name} must hold matrices as projections and vectors as gates")
    layers = [str(layer) for layer in sorted(checkpoint.layer_mapping)]
    names = [f"projectors.{layer}.{kind}.weight" for layer in layers for kind in ("key", "value")]
    native.check_tensors(f"the projection of {path.name}", maps, dict.fromkeys(names, map_shape))
    native.check_tensors(f"the gates of {path.name}", gates, dict.fromkeys(layers, gate_shape))
    bridge = native.empty(
        BridgeConfig(
            sharer=ModelSpec(name=checkpoint.sharer, kv_width=map_shape[1]),
            receiver=ModelSpec(
                name=checkpoint.receiver, kv_heads=gate_shape[0], kv_width=map_shape[0]
            ),
            layer_map=checkpoint.layer_mapping,
        )
    )
    state = {
        "weight": torch.stack([maps[name] for name in names]).unflatten(0, (-1, 2)),
        "gate_logit": torch.stack([gates[layer] for layer in layers]),
    }
    bridge.load_state_dict(state, assign=True)
    return bridge
