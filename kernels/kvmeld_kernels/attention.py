"""PyTorch's own attention, in the precision that is fastest on the device."""

import torch.nn.functional as F
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Each is [batch, heads, tokens, head_dim]. A CPU's bfloat16 kernel is the slower one."""
    dtype = q.dtype
    if q.is_cpu:
        q, k, v = q.float(), k.float(), v.float()
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).to(dtype)
