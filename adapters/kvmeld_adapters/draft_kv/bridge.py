"""The bridge: linear maps from a draft's KV to a side memory, and a gate for each KV head."""

import torch
from torch import Tensor, nn

from kvmeld_adapters.config import BridgeConfig


class Bridge(nn.Module):
    """Its tensors' first axis follows the receiver's layers in ascending order."""

    def __init__(self, config: BridgeConfig) -> None:
        super().__init__()
        self.config = config
        self.receiver_layers = sorted(config.layer_map)
        self.sharer_layers = sorted(set(config.layer_map.values()))
        self._sources = [
            self.sharer_layers.index(config.layer_map[r]) for r in self.receiver_layers
        ]
        layers = len(self.receiver_layers)
        shape = (layers, 2, config.receiver.kv_width, config.sharer.kv_width)  # 2: key, value
        self.weight = nn.Parameter(torch.zeros(shape))
        self.gate_logit = nn.Parameter(torch.zeros(layers, config.receiver_heads))

    def inputs(self, kv: Tensor) -> Tensor:
        """Arrange captured KV as each map reads it: [receiver layers, 2, tokens, sharer width]."""
        return kv.flatten(3)[self._sources]

    def forward(self, kv: Tensor) -> Tensor:
        """Map pre-RoPE KV [sharer_layers, 2, tokens, heads, head_dim] to a side memory.

        The result is [receiver_layers, 2, tokens, heads, head_dim], before the receiver's k-norm.
        Attention is linear in its values, so the gates are folded into them.
        """
        projected = self.inputs(kv).to(self.weight.dtype) @ self.weight.mT
        keys, values = projected.unflatten(-1, (self.config.receiver_heads, -1)).unbind(1)
        return torch.stack([keys, values * self.gate_logit.tanh()[:, None, :, None]], dim=1)
