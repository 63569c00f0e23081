"""Paged attention for one query a row, written for Inductor to fuse on the CPU.

Each (row, page) pair is one item of work, so rows of different lengths cost no padding, and the
fused loops read the pages where they lie. Run uncompiled, this materialises every product.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvmeld_kernels import aot
from kvmeld_kernels.paged import Reads
from kvmeld_kernels.paged import write_kv as write_kv
from kvmeld_kernels.rope import Rope, unrotate

TYPICAL_ROWS = 4


class Items(NamedTuple):
    """Item 0 reads nothing, and pads `of_row`."""

    page: Tensor  # [items]
    row: Tensor  # [items]
    visible: Tensor  # [items, page_size]
    of_row: Tensor  # [rows, most items in a row]


def cache_input(cache: Tensor) -> aot.Input:
    return aot.Input(cache.dtype, (64, *cache.shape[1:]), (0,))


def item_inputs(page_size: int) -> list[aot.Input]:
    vector = aot.Input(torch.long, (50,), (0,))
    visible = aot.Input(torch.bool, (50, page_size), (0,))
    return [vector, vector, visible, aot.Input(torch.long, (TYPICAL_ROWS, 13), (0, 1))]


def list_items(reads: Reads) -> Items:
    table, size = reads.table.numpy(), reads.page_size
    first, last = reads.first.numpy()[:, None], reads.last.numpy()[:, None]
    page_starts = np.arange(table.shape[1]) * size
    used = (page_starts + size > first) & (page_starts < last)
    row, column = (np.concatenate([[0], index]) for index in used.nonzero())
    entries = column[:, None] * size + np.arange(size)
    visible = (entries >= first[row]) & (entries < last[row])
    visible[0] = False
    of_row = used.cumsum().reshape(used.shape) * used
    return Items(*map(torch.from_numpy, (table[row, column], row, visible, of_row)))


def _stored(x: Tensor) -> Tensor:
    """Make Inductor compute `x` once, where it would inline it into the loop over every key."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def paged_attention(q: Tensor, cache: Tensor, items: Items, scale: float) -> Tensor:
    # Axes: item, KV head, query head in its group, slot in the page, head_dim.
    k, v = (cache[items.page, half].float()[:, :, None] for half in (0, 1))
    grouped = _stored(q.float().unflatten(1, (cache.shape[2], -1)))[items.row][:, :, :, None]
    visible = items.visible[:, None, None]
    scores = torch.where(visible, (grouped * k).sum(-1) * scale, -1e30)
    top = scores.amax(-1)
    weights = torch.where(visible, (scores - top[..., None]).exp(), 0.0)
    # Masking `v` by `visible` instead would make Inductor vectorise the strided axis.
    partial = (weights[..., None] * torch.where(v.abs() < torch.inf, v, 0.0)).sum(3)
    # Merge each row's pages, as flash decoding does.
    tops = top[items.of_row]
    shares = (tops - tops.amax(1, keepdim=True)).exp()
    total = (weights.sum(-1)[items.of_row] * shares).sum(1).clamp(min=1e-30)
    out = (partial[items.of_row] * shares[..., None]).sum(1) / total[..., None]
    return out.flatten(1, 2).to(q.dtype)


def add_side_attention(out: Tensor, q: Tensor, rope: Rope, cache: Tensor, items: Items) -> Tensor:
    return out + paged_attention(unrotate(q, rope), cache, items, q.shape[-1] ** -0.5)
