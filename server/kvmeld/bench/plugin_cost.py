"""What the plugin adds to vLLM's decode step. Both are called in this process, and take turns."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from kvmeld.bench.stock import CONTEXT, KV_BYTES, Stock
from kvmeld.bench.workloads import Json, Requests, Sizes
from kvmeld.engines.interface import Capture, Job, Sampling
from kvmeld.engines.vllm.engine import VllmEngine
from kvmeld.methods.drafts import collect
from kvmeld.methods.pair import load_pairs
from kvmeld.settings import load_settings
from kvmeld.workers.build import engine_options, pick_engine
from kvmeld_kernels.side import SideMemory

_BATCHES = 1, 16
_SIZES = Sizes(prompt_tokens=164, max_tokens=96, max_draft_tokens=80)
_SIDE_LAYERS = 6


async def run_plugin_cost(flags: Json, requests: int) -> dict[str, float]:
    """The receiver's step, stock and then with each kind of message."""
    settings = load_settings(None, **flags | {"engine": "vllm"})
    options = replace(engine_options(settings), kv_cache_bytes=2 * KV_BYTES, max_model_len=CONTEXT)
    pick_engine(settings, options.device.type == "cuda")
    (pair,) = load_pairs(settings.models, options.device, options.dtype)
    receiver, make = pair.receiver, Requests(pair.receiver.tokenizer).make
    every, sampling = list(range(receiver.shape.layers)), Sampling(_SIZES.max_tokens)
    layers = every[-_SIDE_LAYERS:]
    shape = len(layers), 2, _SIZES.max_draft_tokens, *receiver.shape[1:]
    side = SideMemory(layers, torch.randn(shape).to(options.device, options.dtype))
    samples: dict[str, list[float]] = defaultdict(list)
    with (
        closing(await VllmEngine.start({receiver: layers}, options, {})) as ours,
        closing(Stock(receiver, options)) as stock,
    ):

        async def resumed(ids: list[int]) -> Job:
            kv = (await collect(ours.run(Job(receiver, ids[:-1], capture=Capture(every))))).kv
            return Job(receiver, ids, sampling, resume=kv)

        for batch in _BATCHES * (requests + 1):
            prompts = [
                receiver.tokenizer.render(make(_SIZES)["messages"]).ids for _ in range(batch)
            ]
            jobs = {
                "side memory": [Job(receiver, ids, sampling, side=side) for ids in prompts],
                "fused cache": [await resumed(ids) for ids in prompts],
            }
            step = await _step_seconds(stock.generate(ids, sampling.max_tokens) for ids in prompts)
            samples[f"ms a stock step, {batch} at once"].append(1000 * step)
            for kind, own in jobs.items():
                cost = await _step_seconds(map(ours.run, own)) / step
                samples[f"times that with a {kind}, {batch} at once"].append(cost)
    return {name: median(values[1:]) for name, values in samples.items()}  # less the warm-up


async def _step_seconds(streams: Iterable[AsyncIterator[Any]]) -> float:
    """The mean time between tokens, once every stream has passed its prefill."""

    async def arrivals(stream: AsyncIterator[Any]) -> list[float]:
        return [time.perf_counter() async for _ in stream]

    times = await asyncio.gather(*map(arrivals, streams))
    start = max(stream[1] for stream in times)
    steady = [moment for moment in min(times, key=lambda stream: stream[-1]) if moment >= start]
    return (steady[-1] - steady[0]) / (len(steady) - 1)
