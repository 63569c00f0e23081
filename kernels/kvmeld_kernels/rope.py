"""Undoing rotary position embeddings: side memories and their queries have no positions."""

import torch
from torch import Tensor

Rope = tuple[Tensor, Tensor]
"""The cos and sin that a layer applied, each [1, tokens, head_dim]."""


def unrotate(x: Tensor, rope: Rope) -> Tensor:
    """Return what `x` [tokens, heads, head_dim] was before RoPE.

    Dividing by cos² + sin² removes both YaRN's scale and the tables' own rounding.
    """
    cos, sin = (table[0, :, None].float() for table in rope)
    low, high = x.float().chunk(2, dim=-1)
    plain = x.float() * cos + torch.cat([high, -low], dim=-1) * sin
    return (plain / (cos * cos + sin * sin)).to(x.dtype)
