"""Sending requests, in turn or at once, and the figures of their timings."""

import asyncio
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from kvmeld.bench.senders import Send, Timing
from kvmeld.bench.workloads import Json


async def take_turns(senders: Sequence[Send], bodies: list[Json]) -> list[Json]:
    """Each sender's figures. They alternate, because a shared machine's speed drifts."""
    rounds = [[await send(body) for send in senders] for body in bodies]
    return [figures(own, sum(t.total for t in own)) for own in zip(*rounds, strict=True)]


async def at_once(send: Send, bodies: list[Json], concurrency: int) -> Json:
    """Each of `concurrency` clients sends its next request when its last one is answered."""
    waiting = iter(bodies)

    async def client() -> list[Timing]:
        return [await send(body) for body in waiting]

    timings = [
        t for own in await asyncio.gather(*(client() for _ in range(concurrency))) for t in own
    ]
    return figures(timings, max(t.end for t in timings) - min(t.start for t in timings))


def figures(timings: Sequence[Timing], seconds: float) -> Json:
    return {
        "requests": len(timings),
        "first_token": percentiles([t.first_token for t in timings]),
        "between_tokens": percentiles([b - a for t in timings for a, b in pairwise(t.tokens)]),
        "total": percentiles([t.total for t in timings]),
        "requests_per_second": len(timings) / seconds,
        "tokens_per_second": sum(len(t.tokens) for t in timings) / seconds,
        "draft_tokens": float(np.mean([t.draft_tokens for t in timings])),
        "stages": {s: float(np.median([t.stages[s] for t in timings])) for s in timings[0].stages},
    }


def percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {f"p{p}": float(np.percentile(seconds or [0], p)) for p in (50, 99)}
