"""The paper's bridge: each receiver layer reads one sharer layer, through two linear maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kvmeld_adapters.config import BridgeConfig
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_kernels.side import Pace, SideMemory


class PaperBridge(Bridge):
    """Each tensor's first axis follows the receiver's layers that it serves, in ascending order.

    A paced layer reads one entry at a time, so it has a map for values and none for keys.
    """

    def __init__(self, config: BridgeConfig) -> None:
        super().__init__(config)
        self.attending_layers = [r for r in self.receiver_layers if r not in self.paced_layers]
        self.is_paced = [layer in self.paced_layers for layer in self.receiver_layers]
        widths = config.receiver.kv_width, config.sharer.kv_width
        self.weight = nn.Parameter(torch.zeros(len(self.attending_layers), 2, *widths))  # K, V
        if self.paced_layers:
            self.paced_weight = nn.Parameter(torch.zeros(len(self.paced_layers), *widths))

    def source(self, layer: int) -> int:
        """Which of the captured layers a receiver's layer reads."""
        return self.sharer_layers.index(self.config.layer_map[layer])

    def project(self, kv: Tensor, lengths: list[int]) -> Sequence[Tensor]:
        sent, mapped = kv.flatten(3), {}
        for layer, weight in zip(self.attending_layers, self.weight, strict=True):
            mapped[layer] = sent[self.source(layer)] @ weight.mT.to(kv.dtype)
        for index, layer in enumerate(self.paced_layers):
            values = sent[self.source(layer), 1] @ self.paced_weight[index].T.to(kv.dtype)
            mapped[layer] = torch.stack([torch.zeros_like(values), values])
        projected = torch.stack([mapped[layer] for layer in self.receiver_layers])
        keys, values = projected.unflatten(-1, (self.config.receiver_heads, -1)).unbind(1)
        return self.gated(keys, values).split(lengths, dim=2)

    def side_memory(
        self,
        kv: Tensor,
        draft: Sequence[int],
        prompt: Sequence[int],
        prefix_tokens: int,
        opening: int | None = 0,
    ) -> SideMemory:
        """Paced layers show each draft token, from `opening` on, as the answer reaches its place.

        They stay shut with no opening, or a prefix that is not how the draft begins: the two
        could not keep in step. After any prefix, the attending layers alone choose one token.
        """
        begins = len(prompt) - prefix_tokens
        in_step = list(prompt[begins:]) == list(draft[:prefix_tokens])
        pace = Pace(
            self.paced_layers, begins - 1 - opening if in_step and opening is not None else None
        )
        if prefix_tokens and in_step and self.paced_layers:
            kv = kv.clone()
            kv[self.is_paced, :, : prefix_tokens + 1] = 0
        return SideMemory(self.receiver_layers, kv, pace)
