"""The differentiable forward pass: whole sequences, no cache, an optional side memory each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvmeld_kernels.hook import Decoder, call_layer
from kvmeld_kernels.rope import Rope, unrotate

Observer = Callable[[int, Tensor, Tensor, Tensor], None]
"""Is shown each layer's (index, q, k, v) without RoPE, each [tokens, heads, head_dim]."""


def forward(
    decoder: Decoder,
    sequences: Sequence[Sequence[int]],
    keep: Sequence[int] = (),
    side_layers: Sequence[int] = (),
    side_memories: Sequence[Tensor] = (),
    observe: Observer | None = None,
) -> Tensor:
    """Return logits at the indices `keep` of the concatenated sequences.

    Each side memory is [len(side_layers), 2, entries, kv_heads, head_dim], as a bridge gives it.
    """
    device = decoder.device
    lengths = [len(ids) for ids in sequences]
    steps = torch.arange(max(lengths), device=device)
    row, position = (steps < torch.tensor(lengths, device=device)[:, None]).nonzero().unbind(1)
    distance = steps[:, None] - steps
    if side_layers:
        memory = pad_sequence([m.movedim(2, 0) for m in side_memories], batch_first=True)
        sizes = torch.tensor([m.shape[2] for m in side_memories], device=device)
        side_mask = torch.arange(memory.shape[1], device=device) < sizes[:, None, None, None]

    def padded(x: Tensor) -> Tensor:
        return x.new_zeros(len(lengths), len(steps), *x.shape[1:]).index_put((row, position), x)

    def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (padded(q), k, v))
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        return out[row, :, position]

    def run_layer(index: int, hidden: Tensor, rope: Rope) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
            if observe:
                observe(index, unrotate(q, rope), unrotate(k, rope), v)
            mask = (distance >= 0) & (distance < (decoder.windows[index] or len(steps)))
            out = attention(q, padded(k), padded(v), mask, options["scaling"])
            if index not in side_layers:
                return out
            keys, values = memory[:, :, side_layers.index(index)].to(q.dtype).unbind(2)
            keys = decoder.norm_keys(index, keys)
            return out + attention(unrotate(q, rope), keys, values, side_mask, None)

        return call_layer(decoder.layers[index], hidden, rope, attend)

    ids = torch.tensor([token for ids in sequences for token in ids], device=device)
    kept = torch.tensor(keep, dtype=torch.long, device=device)
    return decoder.forward(ids, position, kept, run_layer)
