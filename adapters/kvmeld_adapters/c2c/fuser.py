"""The fuser: for each receiver layer, one small network for its keys and one for its values.

Each such network is a *unit*. Every tensor stacks all units on its first axis (layer by layer,
keys before values), so the whole fuser runs as a handful of batched matrix products.
"""

import copy
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvmeld_adapters.config import FuserConfig


def _uniform(fan_in: int, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


class _Linear(nn.Module):
    def __init__(self, units: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _uniform(inputs, units, outputs, inputs)
        self.bias = _uniform(inputs, units, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias[:, None], x, self.weight.mT)


class _Block(nn.Module):
    def __init__(self, units: int, width: int, inner: int) -> None:
        super().__init__()
        self.norm = nn.Parameter(torch.ones(units, width))
        self.up = _uniform(width, units, inner, width)
        self.down = _uniform(inner, units, width, inner)

    def forward(self, h: Tensor) -> Tensor:
        normed = F.rms_norm(h, h.shape[-1:], eps=1e-6) * self.norm[:, None]
        return torch.baddbmm(h, F.gelu(normed @ self.up.mT), self.down.mT)


class Fuser(nn.Module):
    def __init__(self, config: FuserConfig) -> None:
        super().__init__()
        self.config = config
        self.units = [(layer, half) for layer in sorted(config.layer_map) for half in (0, 1)]
        n, width, inner = len(self.units), config.hidden_dim, config.intermediate_dim
        self.input = _Linear(n, config.sharer.kv_width + config.receiver.kv_width, width)
        self.trunk = _Block(n, width, inner)
        self.update_blocks = nn.Sequential(
            *(_Block(n, width, inner) for _ in range(config.depth - 2))
        )
        self.update_out = _Linear(n, width, config.receiver.kv_width)
        self.weight_block = _Block(n, width, width)
        self.weight_out = _Linear(n, width, config.receiver_heads)
        self.gate_logit = nn.Parameter(torch.zeros(n))

    @property
    def sharer_layers(self) -> list[int]:
        """The layers that `forward` needs from the sharer."""
        return sorted({self.config.layer_map[layer] for layer, _ in self.units})

    def select(self, indices: Sequence[int]) -> Self:
        """A fuser that holds only these of the units."""
        if list(indices) == list(range(len(self.units))):
            return self
        kept = {id(p): nn.Parameter(p[list(indices)], p.requires_grad) for p in self.parameters()}
        fuser = copy.deepcopy(self, memo=kept)
        fuser.units = [self.units[index] for index in indices]
        return fuser

    def without_closed_gates(self) -> Self:
        return self.select((self.gate_logit > 0).nonzero().flatten().tolist())

    def forward(self, sharer_kv: Tensor, receiver_kv: Tensor) -> Tensor:
        """Return what to add to `receiver_kv` [all layers, 2, tokens, heads, head_dim].

        `sharer_kv` is [sharer_layers, 2, tokens, ...]. Both models' keys are after RoPE.
        """
        layers, halves = ([unit[axis] for unit in self.units] for axis in (0, 1))
        captured = self.sharer_layers
        sources = [captured.index(self.config.layer_map[layer]) for layer in layers]
        result = torch.zeros_like(receiver_kv)
        result[layers, halves] = self.additions(
            sharer_kv[sources, halves], receiver_kv[layers, halves]
        )
        return result

    def additions(self, sent: Tensor, own: Tensor) -> Tensor:
        """Run each unit on its own inputs. All three are [units, tokens, heads, head_dim]."""
        h = self.trunk(self.input(torch.cat([sent.flatten(2), own.flatten(2)], dim=-1)))
        update = self.update_out(self.update_blocks(h)).view(own.shape)
        weight = self.weight_out(self.weight_block(h)).sigmoid()
        return update * (weight * (self.gate_logit > 0)[:, None, None])[..., None]
