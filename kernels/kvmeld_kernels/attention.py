"""Differentiable attention, in the form that is fastest on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_QUERIES = 256  # up to here, a CPU does better to hold all the scores than to tile them


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Each is [batch, heads, tokens, head_dim]. `mask` must allow each query a key."""
    dtype = q.dtype
    if q.is_cpu and q.shape[2] <= _FEW_QUERIES:
        grouped = q.unflatten(1, (k.shape[1], -1)) * (scale or q.shape[-1] ** -0.5)
        scores = (grouped.flatten(2, 3) @ k.mT).unflatten(2, grouped.shape[2:4])
        weights = scores.masked_fill(~mask[:, :, None], -torch.inf).softmax(-1)
        return (weights.flatten(2, 3) @ v).view(q.shape)
    if q.is_cpu:  # whose fused kernel is slower in bfloat16
        q, k, v = q.float(), k.float(), v.float()
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).to(dtype)
