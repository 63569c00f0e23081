"""One request at a time: the server over HTTP, and plain, taking turns on the same requests."""

import json
import logging
import time
from statistics import median
from typing import Any, NamedTuple

import httpx

from kvmeld.bench.local_server import local_server
from kvmeld.bench.plain import Plain
from kvmeld.bench.workloads import HEADING, Sizes, conditions, make_request
from kvmeld.methods.pair import load_pairs
from kvmeld.request import ChatRequest
from kvmeld.settings import load_settings
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import pick_device, pick_dtype

log = logging.getLogger(__name__)

_DEFAULT_ANSWER_TOKENS = {"c2c": 64, "draft_kv": 32}


class Timing(NamedTuple):
    first_token: float  # seconds
    total: float
    draft_tokens: float
    stages: dict[str, float]  # seconds, as the server reports them


def compare(flags: dict[str, str], sizes: Sizes, requests: int) -> dict[str, Any]:
    """Medians for the server that `kvmeld serve` starts with `flags`, and for plain."""
    settings = load_settings(None, **flags)
    device = pick_device(settings.device)
    dtype = pick_dtype(settings.dtype, device)
    (pair,) = load_pairs(settings.models, device, dtype)
    method = pair.methods[0]
    sizes = sizes._replace(max_tokens=sizes.max_tokens or _DEFAULT_ANSWER_TOKENS[method])
    bodies = [make_request(pair.receiver.tokenizer, sizes, seed) for seed in range(requests + 1)]
    plain = Plain(pair, device, dtype)  # first, so that the server sizes its pages around it
    arguments = [v if k == "adapter" else f"--{k}={v}" for k, v in flags.items()]
    ours, theirs = [], []
    with (
        local_server(*arguments) as server,
        httpx.Client(base_url=server.url, timeout=None, trust_env=False) as client,
    ):
        warm_up = bodies.pop() | {"max_tokens": 4, "max_draft_tokens": 4}
        _time_server(client, warm_up)
        _time_plain(plain, warm_up)
        for number, body in enumerate(bodies, 1):
            ours.append(_time_server(client, body))
            theirs.append(_time_plain(plain, body))
            totals = ours[-1].total, theirs[-1].total
            log.info("%s %d of %d: %.2f s, plain %.2f s", method, number, requests, *totals)
    kvmeld, baseline = _medians(ours), _medians(theirs)
    return {
        "method": method,
        **conditions(pair, device, dtype, sizes, requests),
        "kvmeld": kvmeld._asdict(),
        "plain": baseline._asdict(),
        "speedup": baseline.total / kvmeld.total,
    }


def table(result: dict[str, Any]) -> str:
    ours, plain = result["kvmeld"], result["plain"]
    row = "{first_token:>12.3f} s{total:>10.3f} s{draft_tokens:>14g}"
    first = plain["first_token"] / ours["first_token"]
    stages = (f"{stage} {s * 1000:.1f} ms" for stage, s in ours["stages"].items() if s)
    return "\n".join(
        [
            f"{result['method']}: {HEADING.format(**result)}",
            f"{'':8}{'first token':>14}{'total':>12}{'draft tokens':>14}",
            f"{'plain':8}{row.format(**plain)}",
            f"{'kvmeld':8}{row.format(**ours)}",
            f"{'speed-up':8}{first:>12.2f} x{result['speedup']:>10.2f} x",
            f"kvmeld by stage: {', '.join(stages)}",
        ]
    )


def _time_server(client: httpx.Client, body: dict[str, Any]) -> Timing:
    start, first_token = time.perf_counter(), None
    streamed = body | {"stream": True, "return_token_ids": True}
    with client.stream("POST", "/v1/collaborate", json=streamed) as response:
        for line in filter(lambda line: "{" in line, response.iter_lines()):
            chunk = json.loads(line.removeprefix("data: "))
            if "error" in chunk:
                raise InputError(f"the server answered: {chunk['error']['message']}")
            if first_token is None and chunk["choices"][0]["token_ids"]:
                first_token = time.perf_counter() - start
    assert first_token
    total, report = time.perf_counter() - start, chunk["collaboration"]
    stages = {stage: ms / 1000 for stage, ms in report["timings_ms"].items()}
    return Timing(first_token, total, report["draft_tokens"], stages)


def _time_plain(plain: Plain, body: dict[str, Any]) -> Timing:
    start = time.perf_counter()
    answer = plain.answer(ChatRequest.model_validate(body))
    return Timing(answer.first_token_at - start, time.perf_counter() - start, len(answer.draft), {})


def _medians(timings: list[Timing]) -> Timing:
    first_token, total, draft_tokens, stages = zip(*timings, strict=True)
    by_stage = {stage: median(each[stage] for each in stages) for stage in stages[0]}
    return Timing(median(first_token), median(total), median(draft_tokens), by_stage)
