"""The vLLM engine beside stock vLLM: the plugin's cost while decoding, and C2C against text.

Both sides are called in this process, without HTTP, and take turns on the same prompts.
"""

import asyncio
import gc
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, closing
from itertools import count
from statistics import median
from typing import Any

import torch

from kvmeld.bench.workloads import HEADING, Sizes, conditions, make_request
from kvmeld.engines.interface import Capture, Job, Sampling
from kvmeld.engines.options import EngineOptions
from kvmeld.engines.vllm.engine import VllmEngine
from kvmeld.methods.drafts import collect
from kvmeld.methods.pair import Pair, load_pairs
from kvmeld.methods.service import Service
from kvmeld.request import ChatRequest
from kvmeld.settings import load_settings
from kvmeld.workers.build import pick_engine
from kvmeld_adapters.models import LanguageModel, pick_device, pick_dtype
from kvmeld_kernels.side import SideMemory

_BATCHES = 1, 16
_DECODED_TOKENS = 96
_CONTEXT = 4096
_SIDE_LAYERS = 6  # as many as the bundled bridge has
_KV_BYTES = 2**31  # for ours, and again for stock


def compare(flags: dict[str, str], sizes: Sizes, requests: int) -> dict[str, Any]:
    settings = load_settings(None, **flags | {"engine": "vllm"})
    device = pick_device(settings.device)
    pick_engine(settings, device.type == "cuda")
    options = EngineOptions(device, pick_dtype(settings.dtype, device), _KV_BYTES, _CONTEXT)
    (pair,) = load_pairs(settings.models, device, options.dtype)
    samples = asyncio.run(_measure(pair, options, sizes, requests))
    gc.collect()  # as in `VllmEngine.close`
    seconds = {name: median(values[1:]) for name, values in samples.items()}  # less the warm-up
    return conditions(pair, device, options.dtype, sizes, requests) | {"seconds": seconds}


def table(result: dict[str, Any]) -> str:
    seconds, kinds = result["seconds"], ("stock", "side memory", "fused cache")
    lines = [HEADING.format(**result), f"{'decode step':14}" + "".join(f"{k:>20}" for k in kinds)]
    for batch in _BATCHES:
        steps = [seconds[f"{kind} step at {batch}"] for kind in kinds]
        cells = (f"{step * 1000:.2f} ms ({step / steps[0] - 1:+.1%})" for step in steps)
        lines.append(f"{f'{batch} at once':14}" + "".join(f"{cell:>20}" for cell in cells))
    c2c, t2t = seconds["c2c"], seconds["t2t"]
    lines.append(
        f"c2c {c2c:.3f} s; text-to-text on stock vLLM, with a draft of "
        f"{result['max_draft_tokens']} tokens, {t2t:.3f} s: {t2t / c2c:.2f} x"
    )
    return "\n".join(lines)


class _Stock:
    """vLLM with no plugin and its default settings, but for its memory."""

    def __init__(self, model: LanguageModel, options: EngineOptions) -> None:
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        arguments = AsyncEngineArgs(
            model=str(model.folder),
            dtype=str(options.dtype).removeprefix("torch."),
            max_model_len=min(_CONTEXT, model.config.max_position_embeddings),
            kv_cache_memory_bytes=_KV_BYTES // 2,
            gpu_memory_utilization=0.01,
        )
        self.llm = AsyncLLM.from_engine_args(arguments)

    async def generate(self, ids: list[int], tokens: int) -> AsyncIterator[int]:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
        params.output_kind = RequestOutputKind.DELTA
        async for result in self.llm.generate(tokens_input(ids), params, uuid.uuid4().hex):
            for token in result.outputs[0].token_ids:
                yield token


async def _measure(
    pair: Pair, options: EngineOptions, sizes: Sizes, requests: int
) -> dict[str, list[float]]:
    sharer, receiver, seeds = pair.sharer, pair.receiver, count()
    every = list(range(receiver.shape.layers))
    side_layers = every[-_SIDE_LAYERS:]
    shape = len(side_layers), 2, sizes.max_draft_tokens, *receiver.shape[1:]
    side = SideMemory(side_layers, torch.randn(shape).to(options.device, options.dtype))
    samples: dict[str, list[float]] = defaultdict(list)

    def prompt() -> list[int]:
        body = make_request(receiver.tokenizer, sizes, next(seeds))
        return receiver.tokenizer.render(body["messages"]).ids

    with ExitStack() as stack:
        ours = await VllmEngine.start({sharer: [], receiver: side_layers}, options, {})
        service = Service([pair], stack.enter_context(closing(ours)), 1)
        stock: dict[LanguageModel, _Stock] = {}
        for model in (sharer, receiver):
            stock[model] = _Stock(model, options)
            stack.callback(stock[model].llm.shutdown)

        async def resumed(ids: list[int]) -> Job:
            kv = (await collect(ours.run(Job(receiver, ids[:-1], capture=Capture(every))))).kv
            return Job(receiver, ids, Sampling(_DECODED_TOKENS), resume=kv)

        for _ in range(requests + 1):
            for batch in _BATCHES:
                prompts = [prompt() for _ in range(batch)]
                sided = [
                    Job(receiver, ids, Sampling(_DECODED_TOKENS), side=side) for ids in prompts
                ]
                streams: dict[str, Iterable[AsyncIterator[Any]]] = {
                    "stock": (stock[receiver].generate(ids, _DECODED_TOKENS) for ids in prompts),
                    "side memory": map(ours.run, sided),
                    "fused cache": map(ours.run, [await resumed(ids) for ids in prompts]),
                }
                for kind, group in streams.items():
                    samples[f"{kind} step at {batch}"].append(await _step_seconds(group))

            body, start = make_request(receiver.tokenizer, sizes, next(seeds)), time.perf_counter()
            await service.answer(ChatRequest.model_validate(body), lambda event: None)
            samples["c2c"].append(time.perf_counter() - start)

            (message,), start = body["messages"], time.perf_counter()
            ids = sharer.tokenizer.render([message]).ids
            draft = [token async for token in stock[sharer].generate(ids, sizes.max_draft_tokens)]
            text = f"{message['content']}\n\n{sharer.tokenizer.decode(draft)}"
            ids = receiver.tokenizer.render([message | {"content": text}]).ids
            async for _token in stock[receiver].generate(ids, sizes.max_tokens):
                pass
            samples["t2t"].append(time.perf_counter() - start)
    return samples


async def _step_seconds(streams: Iterable[AsyncIterator[Any]]) -> float:
    """The mean time between tokens, once every stream has passed its prefill."""

    async def arrivals(stream: AsyncIterator[Any]) -> list[float]:
        return [time.perf_counter() async for _ in stream]

    times = await asyncio.gather(*map(arrivals, streams))
    start = max(stream[1] for stream in times)
    steady = [moment for moment in min(times, key=lambda stream: stream[-1]) if moment >= start]
    return (steady[-1] - steady[0]) / (len(steady) - 1)
