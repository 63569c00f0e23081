"""Fusing prompts on the differentiable forward pass, in the steps that the served method takes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvmeld_adapters.c2c.alignment import Plan, Tokens
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder


def leading(tokens: Tokens, end: int, resume: Tensor | None = None) -> dense.Item:
    return dense.Item(tokens.ids[:end], 0, tokens.positions[:end], resume)


def fuse_prompts(
    receiver: Decoder,
    plans: Sequence[Plan],
    sent: Sequence[Sequence[Tensor]],
    fuser: Callable[[Tensor, Tensor], Tensor],
) -> list[Tensor]:
    """Each prompt's KV to the end of its last fused section. `sent` is the sharer's, by section."""
    layers, kvs = list(range(receiver.shape.layers)), dict[int, Tensor]()
    for turn in range(max(len(plan.fused) for plan in plans)):
        sections = {i: plan.fused[turn] for i, plan in enumerate(plans) if turn < len(plan.fused)}
        items = [leading(plans[i].receiver, s.end, kvs.get(i)) for i, s in sections.items()]
        fresh = dense.capture(receiver, items, layers)
        lengths = [end - start for start, end, _ in sections.values()]
        own = torch.cat([kv[:, :, -n:] for kv, n in zip(fresh, lengths, strict=True)], dim=2)
        fused = own + fuser(torch.cat([sent[i][turn] for i in sections], dim=2), own)
        for i, kv, part in zip(sections, fresh, fused.split(lengths, dim=2), strict=True):
            earlier = [kvs[i]] if turn else []
            kvs[i] = torch.cat([*earlier, kv[:, :, : -part.shape[2]], part], dim=2)
    return [kvs[i] for i in range(len(plans))]
