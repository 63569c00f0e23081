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
        normed = F.rms_norm(h, h.shape[-1:], eps=1e-6) * self.norm[:, None].to(h.dtype)
        return torch.baddbmm(h, F.gelu(normed @ self.up.mT), self.down.mT)


class Projector(nn.Sequential):
    """A three-layer MLP for each unit."""

    def __init__(self, units: int, inputs: int, hidden: int, outputs: int) -> None:
        first, middle = _Linear(units, inputs, hidden), _Linear(units, hidden, hidden)
        super().__init__(first, nn.GELU(), middle, nn.GELU(), _Linear(units, hidden, outputs))


def gumbel_gates(logits: Tensor, temperature: float, seed: int) -> Tensor:
    """Training's gates. As the temperature falls, each is 1 with probability sigmoid(logit)."""
    uniform = torch.rand(logits.shape, generator=torch.Generator().manual_seed(seed))
    return ((logits + uniform.logit(1e-6).to(logits.device)) / temperature).sigmoid()


class Fuser(nn.Module):
    def __init__(self, config: FuserConfig) -> None:
        super().__init__()
        self.config = config
        self.units = [(layer, half) for layer in sorted(config.layer_map) for half in (0, 1)]
        n, width, inner = len(self.units), config.hidden_dim, config.intermediate_dim
        sent, own = config.sharer.kv_width, config.receiver.kv_width
        self.projector: nn.Module = nn.Identity()
        if config.projected_width:
            self.projector = Projector(n, sent, width, config.projected_width)
            sent = config.projected_width
        self.input = _Linear(n, sent if config.form == "project" else sent + own, width)
        self.trunk = _Block(n, width, inner)
        self.update_blocks = nn.Sequential(
            *(_Block(n, width, inner) for _ in range(config.depth - 2))
        )
        self.update_out = _Linear(n, width, own)
        if config.form != "project":
            self.weight_block = _Block(n, width, width)
            self.weight_out = _Linear(n, width, config.receiver_heads)
        self.gate_logit = nn.Parameter(torch.ones(n))  # only the form `gate` trains these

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

    def forward(
        self, sharer_kv: Tensor, receiver_kv: Tensor, gates: Tensor | None = None
    ) -> Tensor:
        """Return what to add to `receiver_kv` [all layers, 2, tokens, heads, head_dim].

        `sharer_kv` is [sharer_layers, 2, tokens, ...]. Both models' keys are after RoPE.
        """
        layers, halves = ([unit[axis] for unit in self.units] for axis in (0, 1))
        captured = self.sharer_layers
        sources = [captured.index(self.config.layer_map[layer]) for layer in layers]
        result = torch.zeros_like(receiver_kv)
        result[layers, halves] = self.additions(
            sharer_kv[sources, halves], receiver_kv[layers, halves], gates
        ).to(result.dtype)
        return result

    def additions(self, sent: Tensor, own: Tensor, gates: Tensor | None = None) -> Tensor:
        """Run each unit on its own inputs. All three are [units, tokens, heads, head_dim]."""
        replaces, sent = self.config.form == "project", self.projector(sent.flatten(2))
        h = self.trunk(self.input(sent if replaces else torch.cat([sent, own.flatten(2)], dim=-1)))
        update = self.update_out(self.update_blocks(h)).view(own.shape)
        if replaces:
            return update - own
        gates = self.gate_logit > 0 if gates is None else gates.to(update.dtype)
        weight = self.weight_out(self.weight_block(h)).sigmoid()
        return update * (weight * gates[:, None, None])[..., None]
