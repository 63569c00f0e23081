"""The fuser: for each receiver layer, one small network for its keys and one for its values.

Each such network is a *unit*. Every tensor stacks all units on its first axis (layer by layer,
keys before values), so the whole fuser runs as a handful of batched matrix products.
"""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvmeld_adapters.config import FuserConfig

_GROUP_WIDTH, _LEAST_GROUP = 4096, 4  # one unit alone would leave oneDNN's fast path


def _uniform(fan_in: int, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


def _rms_norm(h: Tensor) -> Tensor:
    if not h.is_cpu or h.requires_grad or h.dtype != torch.bfloat16:
        return F.rms_norm(h, h.shape[-1:], eps=1e-6)
    # There, PyTorch's takes five passes in float32.
    squares = torch.linalg.vector_norm(h, dim=-1, keepdim=True).float().square()
    return h * (squares / h.shape[-1] + 1e-6).rsqrt().to(h.dtype)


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

    def forward(self, h: Tensor, then: _Linear | None = None) -> Tensor:
        """With `then`, the result passes through that too."""
        normed = _rms_norm(h) * self.norm[:, None].to(h.dtype)
        inner = F.gelu(normed @ self.up.mT)
        if then and self.down.shape[1] < h.shape[-1]:
            return torch.baddbmm(then(h), inner, self.down.mT)
        h = torch.baddbmm(h, inner, self.down.mT)
        return then(h) if then else h

    def fold(self, then: _Linear) -> None:
        """Multiply `down` by the narrower layer that follows it, once instead of for each token."""
        if then.weight.shape[1] < then.weight.shape[2] == self.down.shape[1]:
            self.down = nn.Parameter(then.weight @ self.down, requires_grad=False)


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
        self._groups: list[Fuser] = []  # see `for_serving`

    @property
    def sharer_layers(self) -> list[int]:
        """The layers that `forward` needs from the sharer."""
        return sorted({self.config.layer_map[layer] for layer, _ in self.units})

    def select(self, indices: Sequence[int]) -> Self:
        """A fuser that holds only these of the units. Given a range, it shares their weights."""
        if list(indices) == list(range(len(self.units))):
            return self
        chosen = slice(indices.start, indices.stop) if isinstance(indices, range) else list(indices)
        kept: dict[int, object] = {
            id(p): nn.Parameter(p[chosen], p.requires_grad) for p in self.parameters()
        }
        fuser = copy.deepcopy(self, memo=kept | {id(self._groups): []})
        fuser.units = [self.units[index] for index in indices]
        return fuser

    @torch.no_grad()
    def for_serving(self) -> Self:
        """The same function with less arithmetic. It can be neither trained nor saved.

        On a CPU it runs a few units at a time, so that their activations stay in the cache.
        """
        fuser = copy.deepcopy(self, memo={id(p): p for p in self.parameters()})
        if fuser.update_blocks:
            cast(_Block, fuser.update_blocks[-1]).fold(fuser.update_out)
        if self.config.form != "project":
            fuser.weight_block.fold(fuser.weight_out)
        count = len(self.units) // max(_GROUP_WIDTH // self.config.hidden_dim, _LEAST_GROUP)
        if self.gate_logit.is_cpu and count > 1:
            cuts = (len(self.units) * index // count for index in range(count + 1))
            fuser._groups = [fuser.select(range(*span)) for span in pairwise(cuts)]
        return fuser

    def without_closed_gates(self) -> Self:
        return self.select((self.gate_logit > 0).nonzero().flatten().tolist())

    def forward(
        self, sharer_kv: Tensor, receiver_kv: Tensor, gates: Tensor | None = None
    ) -> Tensor:
        """Return what to add to `receiver_kv` [all layers, 2, tokens, heads, head_dim].

        `sharer_kv` is [sharer_layers, 2, tokens, ...]. Both models' keys are after RoPE.
        """
        captured, layer_map = self.sharer_layers, self.config.layer_map
        places = [(2 * i + half, 2 * captured.index(layer_map[i]) + half) for i, half in self.units]
        targets, sources = torch.tensor(places, device=receiver_kv.device).long().view(-1, 2).T
        sent, own = sharer_kv.flatten(0, 1), receiver_kv.flatten(0, 1)
        added = self.additions(sent.index_select(0, sources), own.index_select(0, targets), gates)
        return (
            own.new_zeros(own.shape)
            .index_add_(0, targets, added.to(own.dtype))
            .view_as(receiver_kv)
        )

    def additions(self, sent: Tensor, own: Tensor, gates: Tensor | None = None) -> Tensor:
        """Run each unit on its own inputs. All three are [units, tokens, heads, head_dim]."""
        if self._groups:
            sizes = [len(group.units) for group in self._groups]
            inputs = zip(self._groups, sent.split(sizes), own.split(sizes), strict=True)
            return torch.cat([group.additions(*rest) for group, *rest in inputs])
        replaces, sent = self.config.form == "project", self.projector(sent.flatten(2))
        h = self.trunk(self.input(sent if replaces else torch.cat([sent, own.flatten(2)], dim=-1)))
        blocks, last = list(self.update_blocks), h
        for block in blocks[:-1]:
            last = block(last)
        update = (blocks[-1](last, self.update_out) if blocks else self.update_out(h)).view(
            own.shape
        )
        if replaces:
            return update - own
        gates = self.gate_logit > 0 if gates is None else gates.to(update.dtype)
        weight = self.weight_block(h, self.weight_out).sigmoid()
        return update * (weight * gates[:, None, None])[..., None]
