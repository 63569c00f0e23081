"""Triton kernels for CUDA. `paged.py` defines the layout and holds each function's twin.

Launch grids depend on shapes alone and nothing is read on the host, so CUDA graphs can record
them. Integers that vary between steps are not specialised on, so warm-up compiles every variant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmeld_kernels.paged import Reads
from kvmeld_kernels.rope import Rope


@triton.jit
def write_kernel(
    cache: tl.tensor,
    slots: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_token_stride: int,
    k_head_stride: int,
    v_token_stride: int,
    v_head_stride: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    d = tl.arange(0, BLOCK_D)
    slot = tl.load(slots + token)
    key = tl.load(k + token * k_token_stride + head * k_head_stride + d, d < DIM)
    value = tl.load(v + token * v_token_stride + head * v_head_stride + d, d < DIM)
    target = cache + ((slot // PAGE * 2 * KV_HEADS + head) * PAGE + slot % PAGE) * DIM + d
    tl.store(target, key, d < DIM)
    tl.store(target + KV_HEADS * PAGE * DIM, value, d < DIM)


@triton.jit(do_not_specialize=["table_stride"])
def attention_kernel(
    out: tl.tensor,
    q: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    scale: float,
    table_stride: int,
    q_token_stride: int,
    q_head_stride: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Flash attention for one tile of a row's (token, query head) pairs that share a KV head.

    With SIDE, RoPE is undone on the queries and the result is added to `out`.
    """
    row, tile, kv_head = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    tile_start = start + tile * BLOCK_M // GROUP
    if tile_start >= end:
        return

    pair = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    token, head = start + pair // GROUP, kv_head * GROUP + pair % GROUP
    d = tl.arange(0, BLOCK_D)[None, :]
    live = (token < end)[:, None] & (d < DIM)
    q_rows = q + (token * q_token_stride + head * q_head_stride)[:, None]
    query = tl.load(q_rows + d, live, 0.0)
    if SIDE:
        c = tl.load(cos + token[:, None] * DIM + d, live, 1.0).to(tl.float32)
        s = tl.load(sin + token[:, None] * DIM + d, live, 0.0).to(tl.float32)
        partner = tl.load(q_rows + (d + DIM // 2) % DIM, live, 0.0).to(tl.float32)
        plain = query.to(tl.float32) * c + tl.where(d < DIM // 2, partner, -partner) * s
        query = (plain / (c * c + s * s)).to(query.dtype)

    low = tl.load(first + token, token < end, 0).to(tl.int32)
    high = tl.load(last + token, token < end, 0).to(tl.int32)
    tile_low, tile_high = tl.load(first + tile_start).to(tl.int32), tl.max(high)
    keys = cache + kv_head * PAGE * DIM
    values = cache + (KV_HEADS + kv_head) * PAGE * DIM
    top = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for block in range(tile_low, tile_high, BLOCK_N):
        entry = block + tl.arange(0, BLOCK_N)
        page = tl.load(table + row * table_stride + entry // PAGE, entry < tile_high, 0)
        offsets = (page * 2 * KV_HEADS * PAGE + entry % PAGE)[:, None] * DIM + d
        stored = (entry < tile_high)[:, None] & (d < DIM)
        key = tl.load(keys + offsets, stored, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        visible = (entry[None, :] >= low[:, None]) & (entry[None, :] < high[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - new_top[:, None])
        decay = tl.exp(top - new_top)
        value = tl.load(values + offsets, stored, 0.0)
        acc = acc * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        top = new_top

    result = acc / tl.maximum(total, 1e-30)[:, None]
    target = out + (token * KV_HEADS * GROUP + head)[:, None] * DIM + d
    if SIDE:
        result += tl.load(target, live, 0.0).to(tl.float32)
    tl.store(target, result.to(out.dtype.element_ty), live)


def write_kv(cache: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    tokens, heads, dim = k.shape
    write_kernel[tokens, heads](
        *(cache, slots, k, v, *k.stride()[:2], *v.stride()[:2]),
        KV_HEADS=heads,
        DIM=dim,
        PAGE=cache.shape[3],
        BLOCK_D=triton.next_power_of_2(dim),
    )


def paged_attention(q: Tensor, cache: Tensor, reads: Reads, scale: float) -> Tensor:
    return _attend(q.new_empty(q.shape), q, None, cache, reads, scale)


def add_side_attention(out: Tensor, q: Tensor, rope: Rope, cache: Tensor, reads: Reads) -> Tensor:
    return _attend(out, q, rope, cache, reads, q.shape[-1] ** -0.5)


def tile_sizes(dim: int, dtype: torch.dtype, decoding: bool) -> dict[str, int]:
    """Tiles whose pipelined loads fit the 99 KB of shared memory that consumer GPUs have."""
    block_d = max(16, triton.next_power_of_2(dim))
    block_n = max(16, min(64, 16384 // (block_d * dtype.itemsize)))
    return {"BLOCK_M": 16 if decoding else block_n, "BLOCK_N": block_n, "BLOCK_D": block_d}


def _attend(
    out: Tensor, q: Tensor, rope: Rope | None, cache: Tensor, reads: Reads, scale: float
) -> Tensor:
    _, _, kv_heads, page_size, dim = cache.shape
    group = q.shape[1] // kv_heads
    tiles = tile_sizes(dim, q.dtype, decoding=reads.most_queries == 1)
    cos, sin = (table.contiguous() for table in rope) if rope else (None, None)
    grid = len(reads.table), triton.cdiv(reads.most_queries * group, tiles["BLOCK_M"]), kv_heads
    attention_kernel[grid](
        *(out, q, cos, sin, cache, reads.table, reads.starts, reads.first, reads.last),
        *(scale, reads.table.stride(0), *q.stride()[:2]),
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PAGE=page_size,
        SIDE=rope is not None,
        num_stages=2,
        **tiles,
    )
    return out
