"""One adapter over HTTP, at each size and concurrency, beside its baselines and its limit."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

from kvmeld.bench import limit
from kvmeld.bench.local_server import LocalServer, local_server, serve_arguments
from kvmeld.bench.memory import watch_memory
from kvmeld.bench.plain import Plain
from kvmeld.bench.senders import Send, over_http, to_plain
from kvmeld.bench.stock import stock_pair
from kvmeld.bench.timing import at_once, take_turns
from kvmeld.bench.workloads import Json, Requests, Sizes
from kvmeld.engines.options import EngineOptions
from kvmeld.methods.pair import Pair, can_speculate, load_pairs
from kvmeld.settings import load_settings
from kvmeld.workers.build import engine_options
from kvmeld_adapters.errors import InputError

log = logging.getLogger(__name__)

Baseline = Callable[[], AbstractContextManager[Send]]

PLAIN, STOCK, SPECULATING = "plain", "vLLM t2t", "vLLM t2t, speculating"
_WARM_UP = Sizes(64, 4, 8)
_PATIENCE_SECONDS = 86_400  # many long prompts at once outlast the default on a CPU
_CUDA_KV_MEMORY = "16GiB"  # which leaves room for the baselines


class Plan(NamedTuple):
    methods: list[str]  # none: the adapter's own
    prompt_tokens: list[int]
    concurrency: list[int]
    max_tokens: int  # 0: 64 for c2c, else 32
    max_draft_tokens: int
    requests: int
    beside: list[str] | None  # None: plain, and vLLM if it is installed


async def run_suite(flags: Json, plan: Plan) -> list[Json]:
    """A row for each method, prompt size and concurrency, on `kvmeld serve` with these flags."""
    settings = load_settings(None, **flags)
    options = engine_options(settings)
    (pair,) = load_pairs(settings.models, options.device, options.dtype)
    methods = plan.methods or [pair.methods[0]]
    if lacking := set(methods) - set(pair.methods):
        raise InputError(f"{pair.name} serves {', '.join(pair.methods)}, not {min(lacking)}")
    baselines = _baselines(pair, options, plan.beside)
    flags = flags | {"request_timeout": _PATIENCE_SECONDS}
    if options.device.type == "cuda":
        flags = flags | {"kv_cache_memory": _CUDA_KV_MEMORY}
    with local_server(*serve_arguments(flags)) as server:
        suite = _Suite(pair, options, plan, server)
        await suite.ours(suite.requests.make(_WARM_UP))
        rows = [
            await suite.alone(*case)
            for case in product(methods, plan.prompt_tokens, plan.concurrency)
        ]
        for name, baseline in baselines.items():  # one at a time, to fit in memory
            await suite.beside(name, baseline, rows)
    return rows


def _baselines(pair: Pair, options: EngineOptions, beside: list[str] | None) -> dict[str, Baseline]:
    @contextmanager
    def plain() -> Iterator[Send]:
        yield to_plain(Plain(pair, options.device, options.dtype))

    installed = find_spec("vllm") is not None
    beside = ["plain", *["vllm"] * installed] if beside is None else beside
    if "vllm" in beside and not installed:
        raise InputError("vLLM is not installed: install kvmeld with its `vllm` extra")
    baselines: dict[str, Baseline] = {PLAIN: plain} if "plain" in beside else {}
    if "vllm" in beside:
        baselines[STOCK] = partial(stock_pair, pair, options, False)
        if pair.bridge and can_speculate(pair):
            baselines[SPECULATING] = partial(stock_pair, pair, options, True)
    return baselines


class _Suite:
    def __init__(self, pair: Pair, options: EngineOptions, plan: Plan, server: LocalServer) -> None:
        self._pair, self._options, self._plan, self._pid = pair, options, plan, server.process.pid
        self.ours, self.requests = over_http(server.url), Requests(pair.receiver.tokenizer)
        self._machine = limit.measure(options.device, options.dtype)

    async def alone(self, method: str, prompt_tokens: int, concurrency: int) -> Json:
        pair, plan, dtype = self._pair, self._plan, self._options.dtype
        answer = plan.max_tokens or (64 if method == "c2c" else 32)
        sizes = Sizes(max(prompt_tokens, self.requests.shortest), answer, plan.max_draft_tokens)
        row: Json = {"sharer": pair.sharer.name, "receiver": pair.receiver.name, "method": method}
        row |= {"device": str(self._options.device), "dtype": str(dtype).removeprefix("torch.")}
        row |= sizes._asdict() | {"concurrency": concurrency}
        log.info("%s, %d tokens in, %d at once", method, prompt_tokens, concurrency)
        bodies = self._bodies(row)
        with watch_memory(self._pid) as memory:
            figures = await at_once(self.ours, bodies, concurrency)
        sizes = sizes._replace(max_draft_tokens=round(figures["draft_tokens"]))
        least = limit.least_seconds(self._machine, pair, dtype, method, sizes, concurrency)
        share = figures["requests_per_second"] * least / concurrency
        bound = self._machine._asdict() | {"seconds": least, "share": share}
        return row | {"kvmeld": figures, "peak_bytes": max(memory), "limit": bound, "beside": {}}

    async def beside(self, name: str, baseline: Baseline, rows: list[Json]) -> None:
        with baseline() as theirs:
            await theirs(self.requests.make(_WARM_UP))
            for row in rows:
                await self._compare(row, name, theirs, rows)

    async def _compare(self, row: Json, name: str, theirs: Send, rows: list[Json]) -> None:
        """One request is compared by its median time, and several by their throughput."""
        log.info("%s, %d tokens in, beside %s", row["method"], row["prompt_tokens"], name)
        ours, concurrency = row["kvmeld"], row["concurrency"]
        if concurrency == 1:
            ours, other = await take_turns([self.ours, theirs], self._bodies(row))
        elif name != PLAIN:
            other = await at_once(theirs, self._bodies(row), concurrency)
        else:  # which serves one request at a time, however many wait
            alike = (
                r for r in rows if all(r[key] == row[key] for key in ("method", "prompt_tokens"))
            )
            known = next((r["beside"][name] for r in alike if name in r["beside"]), None)
            other = known or await at_once(theirs, self._bodies(row)[: self._plan.requests], 1)
        speedup = ours["requests_per_second"] / other["requests_per_second"]
        if concurrency == 1:
            speedup = other["total"]["p50"] / ours["total"]["p50"]
        row["beside"][name] = other | {"kvmeld_total": ours["total"], "speedup": speedup}

    def _bodies(self, row: Json) -> list[Json]:
        sizes = Sizes(*(row[name] for name in Sizes._fields))
        count = max(self._plan.requests, row["concurrency"])
        return [self.requests.make(sizes, row["method"]) for _ in range(count)]
