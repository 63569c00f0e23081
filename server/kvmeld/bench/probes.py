"""Single properties of one server over HTTP: start-up, caching, fairness and overheads."""

import asyncio
import time
from itertools import pairwise
from statistics import median

import psutil

from kvmeld.bench.local_server import local_server, serve_arguments
from kvmeld.bench.memory import resident, watch_memory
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
        figures["GB when ready"] = resident(server.process.pid) / 1e9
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
        self.send, self._pid = over_http(url), pid
        self.make = Requests(pair.receiver.tokenizer).make

    async def working_memory(self, longest: int, token_bytes: int) -> Figures:
        """The sharer reads ever more of one text, so the KV in use is that of the latest prompt."""
        body, peaks = self.make(Sizes(longest, 1, 1), "sharer_only"), []
        text = body["messages"][0]["content"]
        for part in (text[: len(text) // 2], text):
            with watch_memory(self._pid) as memory:
                await self.send(body | {"messages": [{"role": "user", "content": part}]})
            peaks.append(max(memory))
        kv = longest // 2 * token_bytes
        return {
            f"MB more KV, from {longest // 2} to {longest} tokens": kv / 1e6,
            "MB more memory at the peak": (peaks[1] - peaks[0]) / 1e6,
        }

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

        async def added(tokens: int) -> float:
            await asyncio.sleep(0.01)  # for the previous request's log line
            timing = await self.send(body | {"max_tokens": tokens})
            return 1000 * (timing.total - timing.stages["total"])

        figures = {"ms that HTTP adds to a request": median([await added(1) for _ in range(100)])}
        figures["ms that it adds to a token"] = await added(200) / 200
        for streams, tokens in (1, 1000), (16, 250):
            before = sum(process.cpu_times()[:2])
            await asyncio.gather(
                *(self.send(body | {"max_tokens": tokens}) for _ in range(streams))
            )
            spent = (sum(process.cpu_times()[:2]) - before) / (streams * tokens)
            figures[f"ms of its CPU time a token, {streams} at once"] = 1000 * spent
        return figures
