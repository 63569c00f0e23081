"""Paged attention for a few queries a row, written for Inductor to fuse on the CPU.

Each (query, page) pair is one item of work, so rows of different lengths cost no padding, and the
fused loops read the pages where they lie. Run uncompiled, this materialises every product.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvmeld_kernels import aot
from kvmeld_kernels.linear import stored
from kvmeld_kernels.paged import Reads
from kvmeld_kernels.paged import write_kv as write_kv
from kvmeld_kernels.rope import Rope, unrotate


class Items(NamedTuple):
    page: Tensor  # [items]
    query: Tensor  # [items]
    visible: Tensor  # [items, page_size]
    of_query: Tensor  # [queries, most items of one]


def cache_input(cache: Tensor) -> aot.Input:
    return aot.Input(cache.dtype, (64, *cache.shape[1:]), (0,))


def item_inputs(page_size: int) -> list[aot.Input]:
    vector = aot.Input(torch.long, (50,), (0,))
    visible = aot.Input(torch.bool, (50, page_size), (0,))
    return [vector, vector, visible, aot.Input(torch.long, (aot.TYPICAL_ROWS, 13), (0, 1))]


def one_query_items(page_size: int, pages: Tensor, first: Tensor, last: Tensor) -> Items:
    """For compiled code to make. `pages` begin with the one that holds the entry `first`."""
    index = torch.arange(pages.shape[0])
    entries = (first // page_size + index)[:, None] * page_size + torch.arange(page_size)
    return Items(pages, index * 0, (entries >= first) & (entries < last), index[None])


def list_items(reads: Reads) -> Items:
    """Item 0 reads nothing, and pads `of_query`."""
    table, size = reads.table.numpy().repeat(np.diff(reads.starts.numpy()), 0), reads.page_size
    first, last = (edge.numpy()[: len(table), None] for edge in (reads.first, reads.last))
    page_starts = np.arange(table.shape[1]) * size
    used = (page_starts + size > first) & (page_starts < last)
    row, column = (np.concatenate([[0], index]) for index in used.nonzero())
    entries = column[:, None] * size + np.arange(size)
    visible = (entries >= first[row]) & (entries < last[row])
    visible[0] = False
    of_query = used.cumsum().reshape(used.shape) * used
    return Items(*map(torch.from_numpy, (table[row, column], row, visible, of_query)))


def paged_attention(q: Tensor, cache: Tensor, items: Items, scale: float | Tensor) -> Tensor:
    # Axes: item, KV head, slot in the page, head_dim.
    k, v = (cache[items.page, half].float() for half in (0, 1))
    # Masking `v` by `visible` instead would make Inductor vectorise the strided axis.
    v, visible = torch.where(v.abs() < torch.inf, v, 0.0), items.visible[:, None]
    grouped = stored(q.float().unflatten(1, (cache.shape[2], -1)))[items.query]
    heads = []
    for query in grouped.unbind(2):  # unrolled, a group's heads share each load of a key
        scores = torch.where(visible, stored((query[:, :, None] * k).sum(-1)) * scale, -1e30)
        top = scores.amax(-1)
        weights = stored(torch.where(visible, (scores - top[..., None]).exp(), 0.0))
        heads.append((top, weights, (weights[..., None] * v).sum(2)))
    top, weights, partial = (torch.stack(each, dim=2) for each in zip(*heads, strict=True))
    # Merge each query's pages, as flash decoding does.
    tops = top[items.of_query]
    shares = (tops - tops.amax(1, keepdim=True)).exp()
    total = (weights.sum(-1)[items.of_query] * shares).sum(1).clamp(min=1e-30)
    out = (partial[items.of_query] * shares[..., None]).sum(1) / total[..., None]
    return out.flatten(1, 2).to(q.dtype)


def add_side_attention(out: Tensor, q: Tensor, rope: Rope, cache: Tensor, items: Items) -> Tensor:
    return out + paged_attention(unrotate(q, rope), cache, items, q.shape[-1] ** -0.5)
