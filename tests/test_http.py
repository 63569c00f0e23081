"""A real server and worker, on the conformance models."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvmeld.api.schemas import ChatCompletion, ChatCompletionChunk
from kvmeld.events import STAGES
from served import BODY, BRIDGED, ENDLESS, FUSED, GAUGES, chunks_of, eventually, metric, post
from support import CASES, body_for, greedy_of, user

UNENFORCEABLE = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}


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
        "sharer_prompt_tokens": len(BRIDGED["sharer_prompt_ids"]),
        "sharer_completion_tokens": 24,
    }
    assert tuple(answer["collaboration"].pop("timings_ms")) == STAGES
    assert answer["collaboration"] == {
        "method": "draft_kv",
        "adapters": ["qwen2_to_qwen3"],
        "draft_tokens": 24,
    }
    assert "token_ids" not in answer["choices"][0]
    assert metric(client, "kvmeld_stage_seconds_count", stage="draft") == before + 1


@pytest.mark.parametrize("method", ["draft_kv", "c2c", "t2t", "receiver_only", "sharer_only"])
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
    assert [model.id for model in sdk.models.list()] == [*CASES, "smollm2"]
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
        ({"messages": [{"role": "user"}]}, "messages.0"),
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
        ({"n": 17}, "n"),
        ({"max_draft_tokens": 4097}, "max_draft_tokens"),
        ({"messages": user("") * 4097}, "messages"),
        ({"top_logprobs": 2}, None),
        ({"prediction": {"type": "content", "content": "x"}}, "prediction"),
        ({"method": "route", "sharer_messages": None}, "route_threshold"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, None),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages"),
        ({"response_format": {"type": "json_object"}}, None),
        ({"response_format": UNENFORCEABLE, "ignore_eos": False}, "response_format"),
        ({"kv_transfer_params": {"kvmeld": []}}, "kv_transfer_params"),
        ({"vllm_xargs": {"kv_transfer_params": {}}}, "vllm_xargs"),
        ({"logit_bias": {"99999": 5}}, "logit_bias"),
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


def test_each_of_n_choices_streams_as_it_is_sent_whole(client):
    body = BODY | {"n": 3, "temperature": 1.5, "seed": 2**63 - 1, "return_draft": True}
    body |= {"logprobs": True, "top_logprobs": 2, "stop": "e"}
    whole, chunks = post(client, body), chunks_of(client, body)
    ChatCompletion.model_validate(whole)
    parts = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in chunks]
    assert len({choice["message"]["content"] for choice in whole["choices"]}) == 3
    assert whole["usage"]["sharer_completion_tokens"] == 24  # one draft for all
    for choice in whole["choices"]:
        own = [part for part in parts if part.index == choice["index"]]
        assert "".join(part.delta.content or "" for part in own) == choice["message"]["content"]
        assert [part.finish_reason for part in own if part.finish_reason] == [
            choice["finish_reason"]
        ]
        streamed = [entry.bytes for part in own if part.logprobs for entry in part.logprobs.content]
        assert streamed == [entry["bytes"] for entry in choice["logprobs"]["content"]]
    assert "".join(part.delta.draft or "" for part in parts) == whole["collaboration"]["draft"]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.text(max_size=20),
    st.lists(st.text("ae 北🚀", min_size=1, max_size=2), max_size=3),
    st.integers(0, 99),
)
def test_any_stream_joins_to_the_whole_text(client, text, stops, seed):
    body = BODY | {"messages": user(text), "stop": stops, "seed": seed, "temperature": 2}
    body |= {"max_draft_tokens": 2}
    deltas = (chunk["choices"][0]["delta"] for chunk in chunks_of(client, body))
    whole = post(client, body)["choices"][0]["message"]["content"]
    assert "".join(delta.get("content", "") for delta in deltas) == whole
    assert not any(stop in whole for stop in stops)


def test_a_stream_is_kept_alive_while_nothing_comes(client):
    with client.stream("POST", "/v1/collaborate", json=ENDLESS | {"stream": True}) as response:
        (worker,) = client.workers()
        worker.suspend()
        try:
            assert ": keep-alive" in response.iter_lines()
        finally:
            worker.resume()


def test_the_sdk_parses_a_structured_answer(client):
    class Locker(pydantic.BaseModel):
        open: bool
        colour: Literal["red", "green"]

    sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key="sesame", max_retries=0)
    answer = sdk.chat.completions.parse(
        model="smollm2", messages=user("x"), response_format=Locker, max_tokens=300
    )
    assert isinstance(answer.choices[0].message.parsed, Locker)


def test_models_are_listed_with_what_they_serve(client):
    listed = {model["id"]: model for model in client.get("/v1/models").json()["data"]}
    fused = listed[FUSED["name"]]
    assert fused["methods"] == ["c2c", "t_c2c", "t2t", "route", "receiver_only", "sharer_only"]
    assert fused["receiver"].endswith(FUSED["receiver"]) and fused["max_model_len"] > 1000


def test_cached_prefixes_are_not_shared_between_keys(client):
    body, hits = BODY | {"sharer_messages": user("a secret " * 20)}, []
    for key in ("sesame", "other", "sesame"):
        before = metric(client, "kvmeld_prefix_cache_hits_total", role="sharer")
        client.post("/v1/collaborate", json=body, headers={"Authorization": f"Bearer {key}"})
        hits.append(metric(client, "kvmeld_prefix_cache_hits_total", role="sharer") - before)
    assert max(hits[:2]) <= 32 < hits[2]  # earlier requests left the template's start


def test_the_log_has_each_request_and_no_text(client):
    secret = BODY | {
        "messages": user("hush"),
        "sharer_messages": user("hush"),
        "return_draft": True,
    }
    good = client.post("/v1/collaborate", json=secret, headers={"X-Request-Id": "mine-1"})
    bad = [
        client.post("/v1/collaborate", json=secret | b) for b in ({"model": "hush"}, {"hush": 1})
    ]
    text = client.log.read_text()
    lines = {
        e.get("request_id"): e for e in (json.loads(s) for s in text.splitlines() if s[:1] == "{")
    }
    assert lines[good.json()["id"]]["client_request_id"] == "mine-1"
    assert [lines[r.headers["x-request-id"]]["status"] for r in (good, *bad)] == [200, 404, 400]
    assert "hush" not in text + client.get("/metrics").text and "sesame" not in text


def test_no_other_site_may_call_by_default(client):
    response = client.get("/health", headers={"Origin": "http://example.test"})
    assert "access-control-allow-origin" not in response.headers


def test_the_documented_examples_work_and_schemathesis_finds_no_fault(client, tmp_path):
    document = client.get("/openapi.json").json()
    content = document["paths"]["/v1/collaborate"]["post"]["requestBody"]["content"]
    for example in content["application/json"]["examples"].values():
        assert client.post(
            "/v1/collaborate", json=example["value"] | {"model": "smollm2"}
        ).is_success
    request = document["components"]["schemas"]["ChatRequest"]  # steer it to requests that run
    request["properties"]["model"] = {"enum": ["smollm2", FUSED["name"]]}
    request["properties"]["max_completion_tokens"] = {"enum": [1, 4]}
    request["properties"]["max_draft_tokens"] = {"enum": [0, 3]}
    request["required"] += ["model", "max_completion_tokens", "max_draft_tokens"]
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--url", client.url]
    command += ["-H", "Authorization: Bearer sesame", "--exclude-path", "/v1/chat/completions"]
    command += ["--checks=not_a_server_error,status_code_conformance,response_schema_conformance"]
    command += ["--phases=fuzzing", "--max-examples=100", "--seed=0", "--suppress-health-check=all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
