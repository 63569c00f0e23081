"""Undoing and shifting rotary position embeddings."""

import torch
from torch import Tensor

Rope = tuple[Tensor, Tensor]
"""The cos and sin that a layer applied, each [1, tokens, head_dim]."""


def unrotate(x: Tensor, rope: Rope) -> Tensor:
    """Return what `x` [tokens, heads, head_dim] was before RoPE.

    Dividing by cos² + sin² removes both YaRN's scale and the tables' own rounding.
    """
    cos, sin = (table[0, :, None].float() for table in rope)
    return (_turn(x, cos, -sin) / (cos * cos + sin * sin)).to(x.dtype)


def shift(x: Tensor, rope: Rope, direction: int) -> Tensor:
    """Move `x` by the positions that `rope` stands for: later if `direction` is 1, else -1."""
    cos, sin = (table[0, :, None].float() for table in rope)
    return (_turn(x, cos, direction * sin) / torch.hypot(cos, sin)).to(x.dtype)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, dim=-1)
    return x.float() * cos + torch.cat([-high, low], dim=-1) * sin
