"""A bridge whose maps learn on features of unit size, which one learning rate suits."""

import torch
from torch import Tensor, nn

from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.models import LanguageModel


class Scaled(nn.Module):
    scale: Tensor  # [sharer layers, 2, 1, heads, head_dim]

    def __init__(self, bridge: Bridge, sharer: LanguageModel) -> None:
        super().__init__()
        self.bridge = bridge
        self.register_buffer(
            "scale", torch.ones(len(bridge.sharer_layers), 2, 1, *sharer.shape[1:])
        )

    @torch.no_grad()
    def rescale(self, scale: Tensor) -> None:
        """Change the features' scale, and the maps to match."""
        bridge, change = self.bridge, (scale / self.scale).flatten(3)
        bridge.weight.data *= change[[bridge.source(layer) for layer in bridge.attending_layers]]
        if bridge.paced_layers:
            bridge.paced_weight.data *= change[[bridge.source(r) for r in bridge.paced_layers], 1]
        self.scale.copy_(scale)
