"""A bridge maps a draft's KV to a side memory, with a gate for each receiver KV head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kvmeld_adapters.config import BridgeConfig
from kvmeld_kernels.side import SideMemory


class Bridge(nn.Module, ABC):
    """What the paper's form and the wide form have in common."""

    extra_entries = 0  # that a side memory has, beyond one for each draft token

    def __init__(self, config: BridgeConfig) -> None:
        super().__init__()
        self.config = config
        self.receiver_layers, self.sharer_layers = config.receiver_layers, config.sharer_layers
        self.paced_layers = sorted(config.paced_layers or ())
        self.gate_logit = nn.Parameter(
            torch.zeros(len(self.receiver_layers), config.receiver_heads)
        )

    def forward(self, kv: Tensor) -> Tensor:
        """Map pre-RoPE KV [sharer_layers, 2, tokens, heads, head_dim] to a side memory's.

        The result is [receiver_layers, 2, entries, heads, head_dim], before the receiver's k-norm.
        """
        return self.project(kv, [kv.shape[2]])[0]

    @abstractmethod
    def project(self, kv: Tensor, lengths: list[int]) -> Sequence[Tensor]:
        """`forward`, for several drafts that are joined along the token axis."""

    @abstractmethod
    def side_memory(
        self,
        kv: Tensor,
        draft: Sequence[int],
        prompt: Sequence[int],
        prefix_tokens: int,
        opening: int | None = 0,
    ) -> SideMemory:
        """`kv` is what `forward` gave. The receiver's `prompt` ends with its answer's prefix."""

    def gated(self, keys: Tensor, values: Tensor) -> Tensor:
        """Stack the two. Attention is linear in its values, so the gates are folded into them."""
        gates = self.gate_logit.tanh().to(values.dtype)[:, None, :, None]
        return torch.stack([keys, values * gates], dim=1)
