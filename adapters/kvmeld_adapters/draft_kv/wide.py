"""The wide bridge: many receiver layers read every captured layer, and can decline the draft.

Each draft token is encoded as a short code, from its first-layer KV, which identifies the token,
and from its KV at deeper layers. An entry's value is a linear map of its code. Its key also reads
the previous token's code, so the receiver finds its place by content, as its copying heads do in
its own context. The null entry has a learned key and a zero value: a head that attends to it
takes nothing from the draft.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvmeld_adapters.config import BridgeConfig
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_kernels.side import Pace, SideMemory


class WideBridge(Bridge):
    """The maps work in standard units, which the four buffers convert from and to."""

    extra_entries = 1

    input_mean: Tensor  # [sharer layers, 1, K and V]
    input_scale: Tensor
    output_mean: Tensor  # [2, receiver layers * width]
    output_scale: Tensor

    def __init__(self, config: BridgeConfig) -> None:
        super().__init__(config)
        assert config.wide
        self.shape, sources = config.wide, len(self.sharer_layers)
        inputs = 2 * config.sharer.kv_width
        outputs = len(self.receiver_layers) * config.receiver.kv_width
        code = self.shape.token_rank + (sources - 1) * self.shape.context_rank
        self.register_buffer("input_mean", torch.zeros(sources, 1, inputs))
        self.register_buffer("input_scale", torch.ones(sources, 1, inputs))
        self.register_buffer("output_mean", torch.zeros(2, outputs))
        self.register_buffer("output_scale", torch.ones(2, outputs))
        self.token_encoder = nn.Parameter(torch.zeros(self.shape.token_rank, inputs))
        self.context_encoders = nn.Parameter(
            torch.zeros(sources - 1, self.shape.context_rank, inputs)
        )
        self.start_code = nn.Parameter(torch.zeros(code))  # stands before the first token
        self.key_map = nn.Parameter(torch.zeros(outputs, 2 * code))
        self.value_map = nn.Parameter(torch.zeros(outputs, code))
        self.null_key = nn.Parameter(torch.zeros(outputs))

    def standardise(self, kv: Tensor) -> Tensor:
        """[sharer layers, tokens, K and V]."""
        features = kv.transpose(1, 2).flatten(2)
        return (features - self.input_mean.to(kv.dtype)) / self.input_scale.to(kv.dtype)

    def encode(self, features: Tensor) -> Tensor:
        """[tokens, code]."""
        token = F.linear(features[0], self.token_encoder.to(features.dtype))
        context = features[1:] @ self.context_encoders.to(features.dtype).mT
        return torch.cat([token, *context], dim=1)

    def with_previous(self, codes: Tensor, lengths: list[int]) -> Tensor:
        """Each code beside the one before it in its own draft: [tokens, 2 * code]."""
        start = self.start_code.to(codes.dtype)[None]
        previous = [torch.cat([start, own])[:-1] for own in codes.split(lengths)]
        return torch.cat([codes, torch.cat(previous)], dim=1)

    def project(self, kv: Tensor, lengths: list[int]) -> Sequence[Tensor]:
        dtype, codes = kv.dtype, self.encode(self.standardise(kv))
        keys = F.linear(self.with_previous(codes, lengths), self.key_map.to(dtype))
        values = F.linear(codes, self.value_map.to(dtype))
        mean, scale = self.output_mean.to(dtype), self.output_scale.to(dtype)
        entries = self.gated(
            self._by_head(keys * scale[0] + mean[0]), self._by_head(values * scale[1] + mean[1])
        )
        null_key = self._by_head(self.null_key.to(dtype)[None] * scale[0] + mean[0])
        null = torch.stack([null_key, torch.zeros_like(null_key)], dim=1)
        return [torch.cat([null, own], dim=2) for own in entries.split(lengths, dim=2)]

    def side_memory(
        self,
        kv: Tensor,
        draft: Sequence[int],
        prompt: Sequence[int],
        prefix_tokens: int,
        opening: int | None = 0,
    ) -> SideMemory:
        """The receiver reads its prompt as it would alone, so that KV can be cached and shared."""
        first_reader = max(len(prompt) - prefix_tokens - self.shape.prompt_readers, 0)
        return SideMemory(self.receiver_layers, kv, Pace(first_reader=first_reader))

    def _by_head(self, rows: Tensor) -> Tensor:
        """From [entries, layers * width] to [layers, entries, heads, head_dim]."""
        return rows.unflatten(1, (*self.gate_logit.shape, -1)).transpose(0, 1)
