"""Real servers on the conformance models, and ways to ask them."""

import json
import time
from contextlib import contextmanager

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from kvmeld.bench.local_server import local_server
from support import CASES, ROOT, body_for

BRIDGED, FUSED = CASES["qwen2_to_qwen3_private_eos"], CASES["aligned_first"]
BODY = body_for(BRIDGED)
ENDLESS = BODY | {"max_tokens": 4000}
SMALL = ["--engine=embedded", "--eager", "--dtype=float32", "--kv-cache-memory=256MiB"]
GAUGES = ["kvmeld_requests_running", "kvmeld_requests_waiting", "kvmeld_kv_cache_usage_ratio"]


def pair_flags(sharer="qwen2"):
    models = ["--sharer", ROOT / "models" / sharer, "--receiver", ROOT / "models/qwen3"]
    return [
        str(part) for part in (ROOT / BRIDGED["bridge"], "--name", BODY["model"], *models, *SMALL)
    ]


@contextmanager
def serving(*flags, **options):
    """An HTTP client, which also has the server's `url`, `process` and `workers()`."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    with (
        local_server(*map(str, flags), **options) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False, limits=limits) as client,
    ):
        client.url, client.process = server
        client.workers = psutil.Process(server.process.pid).children
        yield client


def post(client, body):
    response = client.post("/v1/collaborate", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def chunks_of(client, body):
    response = client.post("/v1/collaborate", json=body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events if event[0] != ":"]


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == name]
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_idle(client):
    eventually(lambda: [metric(client, name) for name in GAUGES] == [0, 0, 0])
