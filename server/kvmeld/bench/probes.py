"""Single properties of one server over HTTP: start-up, caching, fairness and overheads."""

import asyncio
import time
from itertools import pairwise
from statistics import median

import psutil

from kvmeld.bench.local_server import local_server, serve_arguments
from kvmeld.bench.memory import watch_memory
from kvmeld.bench.senders import Timing, over_http
from kvmeld.bench.timing import percentiles
from kvmeld.bench.workloads import Json, Requests, Sizes
from kvmeld.methods.pair import Pair, load_pairs
from kvmeld.settings import load_settings
from kvmeld.workers.build import engine_options

Figures = dict[str, float]

_PREFILL_STAGES = "sharer_prefill", "transfer", "receiver_prefill"
_NEXT_TURN = [
    {"role": "assistant", "content": "Once upon a time, a pilot found a letter."},
    {"role": "user", "content": "Go on, and make it longer."},
]


async def run_probes(flags: Json, longest: int) -> Figures:
    """`longest` is the prompt that others must stream beside. A history has half its tokens."""
    settings = load_settings(None, **flags)
    options = engine_options(settings)
    (pair,) = load_pairs(settings.models, options.device, options.dtype)
    start = time.perf_counter()
    with local_server(*serve_arguments(flags)) as server:
        figures = {"seconds to ready": time.perf_counter() - start}
        probes = _Probes(pair, server.url, server.process.pid)
        await probes.send(probes.make(Sizes(64, 4, 4)))
        if pair.bridge:
            figures |= await probes.working_memory(longest, pair.sharer.kv_bytes(options.dtype))
            figures |= await probes.side_memory()
        figures |= await probes.next_turn(longest // 2)
        figures |= await probes.stall(longest)
        return figures | await probes.frontend()


class _Probes:
    def __init__(self, pair: Pair, url: str, pid: int) -> None:
        self.send, self.make, self._pid = (
            over_http(url),
            Requests(pair.receiver.tokenizer).make,
            pid,
        )

    async def working_memory(self, longest: int, token_bytes: int) -> Figures:
        """The sharer reads ever more of one text, so the KV in use is that of the latest prompt."""
        body, figures, idle = self.make(Sizes(longest, 1, 1), "sharer_only"), {}, 0
        text = body["messages"][0]["content"]
        for part in (8, 4, 2, 1):
            messages = [{"role": "user", "content": text[: len(text) // part]}]
            with watch_memory(self._pid) as memory:
                await self.send(body | {"messages": messages})
            idle, tokens = idle or memory[0], longest // part
            beyond = max(memory) - idle - tokens * token_bytes
            figures[f"MB beyond the KV, prefilling {tokens} tokens"] = beyond / 1e6
        return {"GB when ready": idle / 1e9} | figures

    async def side_memory(self) -> Figures:
        """Steps are timed past the draft's end, where none checks a guess."""
        gaps: dict[str, list[float]] = {"draft_kv": [], "receiver_only": []}
        for _ in range(5):
            body = self.make(Sizes(164, 160, 64))
            for method, own in gaps.items():
                tokens = (await self.send(body | {"method": method})).tokens[72:]
                own.append(median(b - a for a, b in pairwise(tokens)))
        helped, alone = gaps.values()
        cost = median(a / b for a, b in zip(helped, alone, strict=True))
        return {"ms a receiver's step": 1000 * median(alone), "times that with a side memory": cost}

    async def next_turn(self, history: int) -> Figures:
        def continued(body: Json) -> Json:
            return body | {"messages": [*body["messages"], *_NEXT_TURN]}

        cold = await self.send(continued(self.make(Sizes(history, 1, 1))))
        await self.send(first := self.make(Sizes(history, 1, 1)))
        warm = await self.send(continued(first))
        return {
            f"seconds to the first token, with a cold history of {history}": cold.first_token,
            "times sooner with it cached": cold.first_token / warm.first_token,
            "times shorter sharer_prefill": cold.stages["sharer_prefill"]
            / warm.stages["sharer_prefill"],
        }

    async def stall(self, longest: int) -> Figures:
        async def beside() -> list[Timing]:
            timings = []
            while not prompt.done():
                timings.append(await self.send(self.make(Sizes(64, 64, 1), "receiver_only")))
            return timings

        async def later() -> Timing:
            await asyncio.sleep(0.2)
            return await self.send(body)

        body = self.make(Sizes(longest, 1, 1))
        prompt = asyncio.create_task(later())
        others = [t for own in await asyncio.gather(beside(), beside()) for t in own]
        long = await prompt
        spans = (span for other in others for span in pairwise(other.tokens))
        gap = percentiles([b - a for a, b in spans if b > long.start and a < long.tokens[0]])["p99"]
        seconds = sum(long.stages[stage] for stage in _PREFILL_STAGES)
        return {
            f"seconds to prefill {longest} tokens beside two streams": seconds,
            "of that is their p99 gap between tokens": gap / seconds,
        }

    async def frontend(self) -> Figures:
        """What the client waits beyond the worker's time, and the HTTP process's CPU time."""
        body, process = self.make(Sizes(64, 1, 1), "receiver_only"), psutil.Process(self._pid)
        singles = [await self.send(body) for _ in range(50)]
        before = sum(process.cpu_times()[:2])
        streamed = await self.send(body | {"max_tokens": 1000})
        spent = sum(process.cpu_times()[:2]) - before
        return {
            "ms that HTTP adds to a request": 1000
            * median(t.total - t.stages["total"] for t in singles),
            "ms that HTTP adds to a token": 1000
            * (streamed.total - streamed.stages["total"])
            / len(streamed.tokens),
            "ms of the HTTP process's CPU time a token": 1000 * spent / len(streamed.tokens),
        }
