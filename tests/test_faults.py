"""Real servers under overload, hang-ups, lost workers and signals.

Every accepted request must get its right answer or a clear error, and the gauges return to 0.
"""

import json
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from served import (
    BODY,
    BRIDGED,
    ENDLESS,
    assert_idle,
    eventually,
    metric,
    pair_flags,
    post,
    serving,
)
from support import greedy_of, user

IDS = BODY | {"return_token_ids": True}
RUNNING, WAITING = "kvmeld_requests_running", "kvmeld_requests_waiting"


@pytest.fixture(scope="module")
def two():
    limits = "--workers=2", "--max-running=2", "--max-waiting=3", "--stall-timeout=5"
    with serving(*pair_flags(), *limits) as client:
        yield client


@pytest.fixture(autouse=True)
def settled(request):
    client = request.getfixturevalue("two") if "two" in request.fixturenames else None
    yield
    if client:
        eventually(lambda: metric(client, "kvmeld_workers_ready") == 2)
        assert_idle(client)


def outcome(client, body):
    """The tokens, or else the error's code."""
    response = client.post("/v1/collaborate", json=body)
    if not response.is_success:
        assert response.status_code not in (429, 503) or response.headers["retry-after"]
        return response.json()["error"]["code"]
    return read(response) if body.get("stream") else response.json()["choices"][0]["token_ids"]


def read(response):
    response.read()
    assert response.text.endswith("data: [DONE]\n\n")
    events = [json.loads(line[6:]) for line in response.text.split("\n") if line[:7] == "data: {"]
    if "error" in events[-1]:
        return events[-1]["error"]["code"]
    return [token for event in events for token in event["choices"][0]["token_ids"]]


def open_stream(stack, client, body):
    body = body | {"stream": True, "return_token_ids": True}
    return stack.enter_context(client.stream("POST", "/v1/collaborate", json=body))


def distinct(body, index):
    """Another conversation, which goes to the idler worker."""
    return body | {"messages": user(str(index))}


def test_ten_times_too_many(two):
    with ThreadPoolExecutor(100) as pool:
        results = list(pool.map(lambda i: outcome(two, IDS | {"stream": i % 2 == 0}), range(100)))
    counts = Counter("right" if result == greedy_of(BRIDGED) else result for result in results)
    assert counts.keys() == {"right", "overloaded"} and counts["right"] >= 10


@pytest.mark.parametrize("stage", ["queued", "drafting", "hand-off", "decoding"])
def test_hanging_up_at_any_stage_frees_all_and_spares_others(two, stage):
    long = ENDLESS | {"return_draft": True, "max_draft_tokens": 3 if stage == "hand-off" else 24}
    before = metric(two, "kvmeld_request_errors_total", code="cancelled")
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        streams = [
            open_stream(stack, two, distinct(long, i)) for i in range(6 if stage == "queued" else 1)
        ]
        survivor = pool.submit(outcome, two, IDS)
        if stage == "queued":
            eventually(lambda: metric(two, WAITING) >= 2)
        else:
            wanted = '"content"' if stage == "decoding" else '"draft"'
            lines = (line for line in streams[0].iter_lines() if wanted in line)
            for _ in range({"drafting": 1, "hand-off": 2, "decoding": 5}[stage]):
                next(lines)
    assert survivor.result() == greedy_of(BRIDGED)
    assert_idle(two)
    assert metric(two, "kvmeld_request_errors_total", code="cancelled") == before + len(streams)


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_lost_worker_fails_what_it_began_and_the_rest_moves(two, fault):
    before, victim = metric(two, "kvmeld_worker_restarts_total"), two.workers()[0]
    long = ENDLESS | {"max_tokens": 1500}
    with ExitStack() as stack:
        begun = [open_stream(stack, two, distinct(long, i)) for i in range(4)]
        waiting = [open_stream(stack, two, BODY | {"seed": i}) for i in range(1)]
        waiting += [open_stream(stack, two, distinct(BODY, i)) for i in range(4, 7)]
        eventually(lambda: (metric(two, RUNNING), metric(two, WAITING)) == (4, 4))
        getattr(victim, fault)()
        results = [read(stream) for stream in begun + waiting]
        assert two.get("/health").status_code == 200
    assert results[:4].count("worker_lost") == 2
    for index, result in enumerate(results[:4]):
        assert result == "worker_lost" or result[:16] == outcome(two, distinct(IDS, index))
    assert results[4:] == [
        greedy_of(BRIDGED),
        *(outcome(two, distinct(IDS, i)) for i in range(4, 7)),
    ]
    eventually(lambda: metric(two, "kvmeld_worker_restarts_total") == before + 1)
    assert not victim.is_running()


def test_a_conversation_returns_to_the_worker_that_holds_it(two):
    told = {"messages": user("river sea " * 20), "sharer_messages": None}
    with ExitStack() as stack:
        open_stream(stack, two, ENDLESS)  # so that the conversation starts on the second worker
        post(two, BODY | told)
    assert_idle(two)
    before = metric(two, "kvmeld_prefix_cache_hits_total", role="sharer")
    post(two, BODY | told)
    assert metric(two, "kvmeld_prefix_cache_hits_total", role="sharer") > before + 40


def test_scarce_pages_a_frozen_worker_and_the_operators_rules():
    flags = "--kv-cache-memory=2MB", "--stall-timeout=3", "--drain-timeout=1"
    with serving(
        *pair_flags(), *flags, "--forbid-return-draft", "--cors-origin=http://a.test"
    ) as client:
        with ThreadPoolExecutor(12) as pool:  # three fit at once
            assert set(map(tuple, pool.map(outcome, [client] * 12, [IDS] * 12))) == {
                (*greedy_of(BRIDGED),)
            }
        assert outcome(client, ENDLESS) == "context_length_exceeded"
        assert client.post("/v1/collaborate", json=BODY | {"return_draft": True}).status_code == 400
        allowed = client.get("/health", headers={"Origin": "http://a.test"}).headers
        assert allowed["access-control-allow-origin"] == "http://a.test"
        assert_idle(client)

        client.workers()[0].suspend()
        assert outcome(client, IDS) == "worker_lost"
        assert client.get("/health").status_code == 503
        eventually(lambda: client.get("/health").status_code == 200)
        with ExitStack() as stack:
            stream = open_stream(stack, client, IDS | {"max_tokens": 300, "n": 16})
            client.workers()[0].suspend()
            client.process.terminate()
            assert read(stream) == "unavailable"
        assert client.process.wait(60) == 0


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_drains_requests_and_no_worker_outlives_the_server(how):
    with serving(*pair_flags(), "--max-running=2") as client, ExitStack() as stack:
        (worker,), streams = client.workers(), [open_stream(stack, client, BODY) for _ in range(8)]
        client.process.send_signal(how)
        if how != signal.SIGKILL:
            assert [read(stream) for stream in streams] == [greedy_of(BRIDGED)] * 8
        assert client.process.wait(60) == (-how if how == signal.SIGKILL else 0)
        eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
        with pytest.raises(httpx.ConnectError):
            client.get("/health")


@pytest.mark.vllm
def test_a_frozen_vllm_engine_ends_its_worker():
    with serving(*pair_flags(), "--engine=vllm", "--stall-timeout=8") as client:
        family = psutil.Process(client.process.pid).children(recursive=True)
        listening = [
            c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert set(listening) <= {"127.0.0.1", "::1"}
        assert outcome(client, IDS) == greedy_of(BRIDGED)
        next(process for process in family if "EngineCor" in process.name()).suspend()
        assert outcome(client, IDS) == "worker_lost"
        eventually(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))


def test_a_mismatch_stops_start_up():
    command = [sys.executable, "-m", "kvmeld", "serve", "--port=0", *pair_flags("llama")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert (
        "needs a sharer with KV width 64" in result.stderr and "1 KV heads of 32" in result.stderr
    )
