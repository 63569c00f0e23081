"""A model's shared arena, from the worker's side: who holds which pages, and copying in and out.

Each rank allocates the part for its own KV heads on its own device and shares it once by handle.
Adapters mix all heads, so reading gathers the ranks' parts and writing slices by rank.
"""

import asyncio
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvmeld.engines.vllm.instructions import PAGE_SIZE, Region
from kvmeld_kernels.rope import Rope


class Shard(NamedTuple):
    arena: Tensor  # [pages, 2, the rank's KV heads, PAGE_SIZE, head_dim]
    rope_tables: list[Tensor]  # by layer


def indices(device: torch.device, values: object) -> Tensor:
    """Integers on the device, without waiting for it."""
    host = torch.tensor(values, dtype=torch.long, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


def rope_at(table: Tensor, positions: Tensor) -> Rope:
    """From vLLM's table [positions, head_dim], whose rows are half cos and half sin."""
    cos, sin = table[positions.to(table.device)].to(positions.device)[None].chunk(2, dim=-1)
    return torch.cat([cos, cos], dim=-1), torch.cat([sin, sin], dim=-1)


class Ranges:
    """Hands out runs of pages: first come, first served, and first fit."""

    def __init__(self, pages: int) -> None:
        self.pages = pages
        self.held: list[range] = []
        self._line, self._freed = asyncio.Lock(), asyncio.Event()

    async def allocate(self, count: int) -> range:
        if count > self.pages:
            raise ValueError(f"{count} pages can never fit in an arena of {self.pages}")
        if not count:
            return range(0)
        async with self._line:
            while not (found := self._first_fit(count)):
                self._freed.clear()
                await self._freed.wait()
            self.held.append(found)
            return found

    def free(self, pages: range) -> None:
        if pages:
            self.held.remove(pages)
            self._freed.set()

    def _first_fit(self, count: int) -> range | None:
        start = 0
        for taken in sorted(self.held, key=lambda taken: taken.start):
            if taken.start - start >= count:
                break
            start = taken.stop
        return range(start, start + count) if start + count <= self.pages else None


class SharedArena:
    def __init__(self, shards: list[Shard], heads: int, device: torch.device) -> None:
        self.rope_tables, self.device = shards[0].rope_tables, device
        self.ranges = Ranges(len(shards[0].arena))
        # With more ranks than KV heads, neighbouring ranks hold the same head.
        self._parts = [(rank * heads // len(shards), s.arena) for rank, s in enumerate(shards)]

    def write(self, region: Region, kv: Tensor) -> None:
        """`kv` is [layers, 2, tokens, heads, head_dim]."""
        paged = F.pad(kv, (0, 0, 0, 0, 0, -kv.shape[2] % PAGE_SIZE)).unflatten(2, (-1, PAGE_SIZE))
        for first, arena in self._parts:
            _view(arena, region).copy_(paged[..., first : first + arena.shape[2], :])
        self._synchronize()

    def read(self, region: Region) -> Tensor:
        views = (_view(arena, region) for arena in dict(self._parts).values())
        kv = torch.cat([view.to(self.device) for view in views], dim=-2)
        self._synchronize()
        return kv.flatten(2, 3)[:, :, : region.end - region.start]

    def _synchronize(self) -> None:
        """The ranks are other processes: no stream orders their work after ours."""
        if self.device.type == "cuda":
            for device in {self.device, *(arena.device for _, arena in self._parts)}:
                torch.cuda.synchronize(device)


def _view(arena: Tensor, region: Region) -> Tensor:
    """[layers, 2, pages, PAGE_SIZE, heads, head_dim]."""
    pages = arena[region.page : region.pages.stop]
    return pages.unflatten(0, (len(region.pages), len(region.layers))).permute(1, 2, 0, 4, 3, 5)
