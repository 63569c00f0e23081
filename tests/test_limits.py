"""What the HTTP process refuses before any worker sees it."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from kvmeld.api import protocol, server
from kvmeld.api.app import create_app
from kvmeld.api.intake import parse_request
from kvmeld.api.json_size import JsonMeter
from kvmeld.bench.costly_requests import costly_requests
from kvmeld.events import RequestError
from kvmeld.settings import load_settings
from kvmeld.workers.pool import Pool
from support import run, user

LOADING = 503  # what a request that is let in gets from a pool with no worker


def post(body=None, headers=None, **flags):
    options = load_settings(None, **flags)
    client = TestClient(create_app(Pool(options), options), "http://127.0.0.1:8000")
    content = json.dumps({"messages": user("x")} | (body or {}))
    return client.post("/v1/collaborate", content=content, headers=headers)


def calling(*arguments):
    calls = [{"id": "1", "function": {"name": "f", "arguments": each}} for each in arguments]
    return [{"role": "assistant", "tool_calls": calls}]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": [{"role": "assistant", "tool_calls": [{}] * 20_000}]}, "32768 JSON values"),
        ({"chat_template_kwargs": {"x": [0] * 40_000}}, "32768 JSON values"),
        ({"sharer_messages": calling(*[json.dumps([0] * 20_000)] * 2)}, "32768 JSON values"),
        ({"messages": calling("[" * 900 + "]" * 900)}, "64 levels"),
        ({"chat_template_kwargs": {"x": json.loads("[" * 70 + "]" * 70)}}, "64 levels"),
        ({"chat_template_kwargs": {"x": 10**400}}, "400 digits"),
        ({f"x{i}": 0 for i in range(200)}, "128 fields"),
    ],
)
def test_json_past_a_limit_is_refused(body, words):
    response = post(body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_only_the_first_bad_item_of_a_list_is_examined():
    response = post({"messages": [{"role": "assistant", "tool_calls": [{}] * 1000}]})
    assert "tool_calls.0" in response.text and "tool_calls.1" not in response.text


def count_values(value):
    """As the meter counts: every value inside another, and an empty container once more."""
    if not isinstance(value, list | dict):
        return 0
    items = value.values() if isinstance(value, dict) else value
    return max(len(items), 1) + sum(map(count_values, items))


TRICKY = st.text('\\",[{]x', max_size=6)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.recursive(TRICKY, lambda v: st.lists(v) | st.dictionaries(TRICKY, v), max_leaves=8))
def test_text_in_strings_does_not_count(value):
    text, count = json.dumps([value]).encode(), count_values([value])
    JsonMeter(count).add(text)
    with pytest.raises(RequestError):
        JsonMeter(count - 1).add(text)


def test_the_benchmarks_requests_are_on_the_side_of_the_limits_that_they_claim():
    options = load_settings(None, max_body_size="200kB", max_json_values=4000, max_messages=500)
    for case in costly_requests(options, context=1000):
        body = json.dumps(case.body, ensure_ascii=False).encode()
        assert len(body) <= options.max_body_size, case.name
        if case.refusal in ("", "holds", "cannot fit"):  # these reach a worker
            parse_request(body, options)
        else:
            with pytest.raises(RequestError, match=case.refusal):
                parse_request(body, options)


@pytest.mark.parametrize(
    ("headers", "flags", "status"),
    [
        ({"Origin": "http://evil.test", "Content-Type": "text/plain"}, {}, 403),
        ({"Origin": "null"}, {}, 403),
        ({"Origin": "http://127.0.0.1:3000", "Sec-Fetch-Site": "same-site"}, {}, 403),
        ({"Origin": "http://evil.test"}, {"cors_origin": "http://a.test"}, 403),
        ({"Host": "evil.test:8000", "Origin": "http://evil.test:8000"}, {}, 403),
        ({"Host": "127.0.0.1.evil.test"}, {}, 403),
        ({"Host": "evil.test"}, {"no_auth": True, "host": "0.0.0.0"}, 403),
        ({"Content-Type": "application/x-www-form-urlencoded"}, {}, LOADING),  # curl -d
        ({"Origin": "http://127.0.0.1:8000"}, {}, LOADING),  # the playground
        ({"Host": "LocalHost:9", "Origin": "http://LocalHost:9"}, {}, LOADING),
        ({"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}, {}, LOADING),
        ({"Host": "[::1]:8000"}, {}, LOADING),
        ({"Origin": "http://a.test"}, {"cors_origin": "http://a.test"}, LOADING),
        ({"Origin": "http://a.test"}, {"cors_origin": "*"}, LOADING),
        ({"Host": "kvmeld:8000"}, {"allowed_host": "kvmeld"}, LOADING),
        ({"Host": "a.test"}, {"allowed_host": "*"}, LOADING),
        ({"Host": "a.test", "Authorization": "Bearer k"}, {"api_key": "k"}, LOADING),
    ],
)
def test_other_sites_pages_cannot_use_a_server_with_no_key(headers, flags, status):
    assert post(None, headers, **flags).status_code == status


@asynccontextmanager
async def connection():
    """To a server of this test's own, with no worker."""
    options = load_settings(None)
    http = server._Server(Pool(options), options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(http._serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        try:
            async with asyncio.timeout(30):
                yield reader, writer
        finally:
            writer.close()
            http.should_exit = True
            await serving


HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize(("sent", "answers"), [(b"", 0), (HEALTH, 0), (HEALTH + b"\r\nGET /", 1)])
def test_a_connection_that_never_finishes_its_headers_is_closed(monkeypatch, sent, answers):
    monkeypatch.setattr(protocol, "HEADER_SECONDS", 0.2)
    monkeypatch.setattr(protocol.HeaderLimits, "timeout_keep_alive_handler", lambda self: None)

    async def linger():
        async with connection() as (reader, writer):
            writer.write(sent)
            return await reader.read()

    assert run(linger()).count(b"HTTP/1.1 503") == answers


def test_a_slow_body_is_not_taken_for_slow_headers(monkeypatch):
    monkeypatch.setattr(protocol, "HEADER_SECONDS", 0.2)

    async def pause():
        async with connection() as (reader, writer):
            writer.write(b"POST /v1/collaborate HTTP/1.1\r\nHost: localhost\r\n")
            writer.write(b"Content-Length: 2\r\n\r\n{")
            await asyncio.sleep(0.4)
            writer.write(b"}")
            return await reader.read()

    assert b"messages: Field required" in run(pause())


def test_endless_headers_are_refused():
    async def flood():
        async with connection() as (reader, writer):
            writer.write((HEALTH + b"X: ").ljust(protocol.MAX_HEADER_BYTES + 1, b"x"))
            return await reader.read()

    assert b"headers are over" in run(flood())
