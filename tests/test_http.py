"""A real server and worker, on the conformance models."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvmeld.bench.local_server import local_server
from kvmeld.events import STAGES
from support import CASES, ROOT, body_for, entry_for, greedy_of, user

BRIDGED, FUSED = CASES["qwen2_to_qwen3_private_eos"], CASES["aligned_first"]
BODY = body_for(BRIDGED)
ENDLESS = BODY | {"max_tokens": 4000}
SMALL = ["--engine=embedded", "--eager", "--dtype=float32", "--kv-cache-memory=256MiB"]
GAUGES = ["kvmeld_requests_running", "kvmeld_requests_waiting", "kvmeld_kv_cache_usage_ratio"]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    config = tmp_path_factory.mktemp("server") / "kvmeld.yaml"
    config.write_text(yaml.safe_dump({"models": [entry_for(case) for case in CASES.values()]}))
    with (
        local_server("--config", str(config), "--api-key=sesame", *SMALL) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        client.headers["Authorization"] = "Bearer sesame"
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
    return [json.loads(event.removeprefix("data: ")) for event in events]


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == name]
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_every_case_at_once(client):
    extra = {"return_token_ids": True, "return_draft": True}
    with ThreadPoolExecutor(len(CASES)) as pool:
        answers = pool.map(lambda case: post(client, body_for(case) | extra), CASES.values())
    for case, answer in zip(CASES.values(), answers, strict=True):
        assert answer["choices"][0]["token_ids"] == greedy_of(case)
        assert answer["collaboration"].get("draft_token_ids") == case.get("draft_ids")
    eventually(lambda: [metric(client, name) for name in GAUGES] == [0, 0, 0])


def test_the_response(client):
    before = metric(client, "kvmeld_stage_seconds_count", stage="draft")
    answer = post(client, BODY)
    prompt = len(BRIDGED["receiver_ids"])
    assert answer["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": 16,
        "total_tokens": prompt + 16,
    }
    assert tuple(answer["collaboration"].pop("timings_ms")) == STAGES
    assert answer["collaboration"] == {
        "method": "draft_kv",
        "adapters": ["qwen2_to_qwen3"],
        "draft_tokens": 24,
    }
    assert "token_ids" not in answer["choices"][0]
    assert metric(client, "kvmeld_stage_seconds_count", stage="draft") == before + 1


@pytest.mark.parametrize("method", ["draft_kv", "c2c", "receiver_only", "sharer_only"])
def test_a_stream_joins_to_the_whole_answer(client, method):
    body = (body_for(FUSED) if method == "c2c" else BODY) | {
        "method": method,
        "return_token_ids": True,
    }
    whole, chunks = (
        post(client, body)["choices"][0],
        chunks_of(client, body | {"stream_options": {}}),
    )
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(c["delta"].get("content", "") for c in choices) == whole["message"]["content"]
    assert [token for c in choices for token in c["token_ids"]] == whole["token_ids"]
    assert [c["finish_reason"] for c in choices] == [None] * (len(choices) - 1) + ["length"]
    assert chunks[-1]["collaboration"]["method"] == method
    assert not any("usage" in chunk for chunk in chunks)


def test_the_openai_sdk(client):
    sdk = openai.OpenAI(base_url=str(client.base_url.join("/v1")), api_key="sesame", max_retries=0)
    assert [model.id for model in sdk.models.list()] == list(CASES)
    request = {"model": BODY["model"], "messages": BODY["messages"], "max_completion_tokens": 1}
    choice = sdk.chat.completions.create(**request).choices[0]
    assert choice.finish_reason == "length"
    request["messages"] = [*request["messages"], choice.message.model_dump(), *user("And then?")]
    *_, last = sdk.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (last.usage.completion_tokens, last.collaboration["method"]) == (1, "draft_kv")


def test_a_stop_string_cuts_the_answer(client):
    text = post(client, BODY)["choices"][0]["message"]["content"]
    choice = post(client, BODY | {"stop": text[6:10]})["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        text.partition(text[6:10])[0],
        "stop",
    )


def test_equivalent_spellings(client):
    parts = [{"type": "text", "text": text} for text in ("Be brief.", "Be kind.")]
    one = [{"role": "developer", "content": parts}, *BODY["messages"]]
    two = [{"role": "system", "content": "Be brief.\nBe kind."}, *BODY["messages"]]
    neutral = {"n": 1, "stop": None, "user": "u", "presence_penalty": 0.0, "logprobs": False}
    first, second = (
        post(client, BODY | neutral | {"messages": one}),
        post(client, BODY | {"messages": two}),
    )
    assert first["choices"] == second["choices"] != post(client, BODY)["choices"]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": user([{"type": "image_url", "image_url": {}}])}, "messages.0.content"),
        ({"messages": user("\ud800")}, None),
        ({"messages": user("river " * 5000)}, "messages"),
        ({"messages": user("x" * 9_000_000)}, None),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"seed": 2**64}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "messages"),
        ({"stop": ""}, "stop.0"),
        ({"n": 2}, "n"),
        ({"kv_transfer_params": {"kvmeld": []}}, "kv_transfer_params"),
        ({"vllm_xargs": {"kv_transfer_params": {}}}, "vllm_xargs"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"method": "telepathy"}, "method"),
        ({"method": "c2c"}, "method"),
        ({"model": FUSED["name"]}, "sharer_messages"),
        ({"model": None}, "model"),
        ({"continue_final_message": True}, None),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "messages"),
    ],
    ids=lambda value: str(value)[:40].encode("ascii", "replace").decode(),
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_get_400(client, change, param, stream):
    response = client.post(
        "/v1/collaborate", content=json.dumps(BODY | change | {"stream": stream})
    )
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        param,
    )
    assert error["message"] and "code" in error


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 10**5])
def test_bad_bodies_get_400(client, content):
    assert client.post("/v1/chat/completions", content=content).status_code == 400


def test_other_errors_have_the_same_shape(client):
    for status, response in [
        (404, client.post("/v1/collaborate", json=BODY | {"model": "nobody"})),
        (404, client.get("/v1/nothing")),
        (405, client.get("/v1/collaborate")),
        (401, client.get("/v1/models", headers={"Authorization": "Bearer wrong"})),
        (401, client.post("/v1/collaborate", json=BODY, headers={"Authorization": ""})),
    ]:
        assert response.status_code == status and response.json()["error"]["message"]
    assert client.get("/health", headers={"Authorization": ""}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_the_work(client, stream):
    answered, body = (
        metric(client, "kvmeld_request_success_total"),
        json.dumps(ENDLESS | {"stream": stream}),
    )
    head = "POST /v1/collaborate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
    head += f"Content-Length: {len(body)}"
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: metric(client, "kvmeld_requests_running") == 1)
    # An answer sent after the hang-up outlasts the cancellation, and is far shorter than ENDLESS.
    post(client, BODY)
    assert [metric(client, name) for name in GAUGES] == [0, 0, 0]
    assert metric(client, "kvmeld_request_success_total") == answered + 1


def pair_flags(sharer="qwen2"):
    models = ["--sharer", ROOT / "models" / sharer, "--receiver", ROOT / "models/qwen3"]
    return [str(part) for part in (ROOT / BRIDGED["bridge"], *models, *SMALL)]


def worker_of(server):
    pid = server.process.pid
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker in /proc")
def test_a_dead_worker_ends_its_requests_and_the_server():
    body = ENDLESS | {"model": None, "stream": True}
    with (
        local_server(*pair_flags()) as server,
        httpx.stream(
            "POST", f"{server.url}/v1/collaborate", json=body, trust_env=False
        ) as response,
    ):
        os.kill(worker_of(server), signal.SIGKILL)
        assert b'"message":"the worker stopped"' in response.read()
        assert server.process.wait(60) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker in /proc")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_worker_never_outlives_the_server(how):
    with local_server(*pair_flags()) as server:
        maps = Path(f"/proc/{worker_of(server)}/maps")
        server.process.send_signal(how)
        assert server.process.wait(60) == (-how if how == signal.SIGKILL else 0)

        def gone():
            try:
                return not maps.read_text()
            except OSError:
                return True

        eventually(gone)


@pytest.mark.vllm
def test_a_dead_vllm_engine_stops_an_idle_server():
    import psutil

    with local_server(*pair_flags(), "--engine=vllm") as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        listening = [
            c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert set(listening) <= {"127.0.0.1", "::1"}
        next(process for process in family if "EngineCor" in process.name()).kill()
        assert server.process.wait(120) == 1
        eventually(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))


def test_a_mismatch_stops_start_up():
    command = [sys.executable, "-m", "kvmeld", "serve", "--port=0", *pair_flags("llama")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert (
        "needs a sharer with KV width 64" in result.stderr and "1 KV heads of 32" in result.stderr
    )
