"""The Python client, the terminal chat, the examples and the playground, on a real server."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from kvmeld.request import ChatRequest
from kvmeld_client import AsyncClient, Client, KvmeldError, Options
from served import BODY, BRIDGED, ENDLESS, assert_idle, post
from support import greedy_of, run, user

CLIENTS = Path(__file__).parents[1] / "clients"
OPTIONS = {name: value for name, value in BODY.items() if name != "messages"}
PARCEL = {"model": "smollm2", "messages": user("Where is the parcel?"), "temperature": 0}
PARCEL["sharer_messages"] = user("The parcel is in locker nine. Where is the parcel?")


def program(client, *command, typed=""):
    environment = {"KVMELD_URL": client.url, "KVMELD_API_KEY": "sesame", "PYTHONPATH": str(CLIENTS)}
    options = {"input": typed.encode(), "capture_output": True, "check": True}
    return subprocess.run(command, env=os.environ | environment, **options).stdout.decode()


def test_both_clients_answer_and_stream(client):
    async def asynchronously():
        async with AsyncClient(f"{client.url}/v1/", "sesame") as ours:
            chunks = [chunk async for chunk in ours.stream(BODY["messages"], **OPTIONS)]
            return await ours.models(), await ours.collaborate(BODY["messages"], **OPTIONS), chunks

    with Client(client.url, "sesame") as ours:
        whole = ours.collaborate(BODY["messages"], **OPTIONS, return_token_ids=True, logprobs=True)
        blocking = ours.models(), whole, list(ours.stream(BODY["messages"], **OPTIONS))
        with pytest.raises(KvmeldError, match="no model") as raised:
            ours.collaborate("x", model="nobody")
        stream = ours.stream(BODY["messages"], **OPTIONS | {"max_tokens": ENDLESS["max_tokens"]})
        next(stream)
        stream.close()
    assert whole.choices[0].token_ids == greedy_of(BRIDGED) and raised.value.status == 404
    for models, answer, chunks in (blocking, run(asynchronously())):
        assert "".join(chunk.text for chunk in chunks) == answer.text == whole.text
        assert chunks[-1].usage == answer.usage and models[-1].id == "smollm2"
    assert_idle(client)
    assert {*Options.__annotations__} <= {*ChatRequest.model_fields}


@pytest.mark.parametrize(
    ("replies", "pauses", "message"),
    [
        (["refused", 429, 503, 503], 3, "busy"),
        ([503, 400], 1, "busy"),
        (["refused"] * 4, 3, "connection"),
        ([429, ": keep-alive\n\n"], 1, "ended before"),
        (['data: {"error": {"message": "lost", "code": null, "param": null}}\n\n'], 0, "lost"),
    ],
)
def test_the_client_retries_only_what_has_not_begun(monkeypatch, replies, pauses, message):
    slept, waiting = [], iter(replies)

    def reply(transport, request):
        if (next_reply := next(waiting)) == "refused":
            raise httpx.ConnectError("refused")
        if isinstance(next_reply, str):
            return httpx.Response(200, text=next_reply)
        error = {"message": "busy", "code": None, "param": None}
        return httpx.Response(next_reply, headers={"Retry-After": "9"}, json={"error": error})

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", reply)
    monkeypatch.setattr("time.sleep", slept.append)
    with pytest.raises(KvmeldError, match=message):
        list(Client().stream("x"))
    assert len(slept) == pauses and slept.count(9) == sum(r in (429, 503) for r in replies[:pauses])


def test_the_examples(client):
    expected = post(client, PARCEL | {"max_tokens": 16})["choices"][0]["message"]["content"]
    curl = json.loads(program(client, "sh", CLIENTS / "examples/curl.sh"))
    assert curl["choices"][0]["message"]["content"] == expected
    assert program(client, sys.executable, CLIENTS / "examples/openai_sdk.py") == f"{expected}\n"
    assert program(client, "node", CLIENTS / "examples/stream.mjs") == f"{expected}\n"


def test_the_terminal_chat_needs_no_torch(client):
    typed = "/evidence It is here.\nWhere?\n/method telepathy\nAnd?\n/method t2t\nAnd?\n"
    code = (
        "import sys; from kvmeld_client.chat import main; main(); assert 'torch' not in sys.modules"
    )
    shown = program(
        client,
        sys.executable,
        "-c",
        code,
        "--model=smollm2",
        "--max-tokens=9",
        "--draft",
        typed=typed,
    )
    assert (
        shown.index("draft: ")
        < shown.index("[draft_kv")
        < shown.index("error: method")
        < shown.index("[t2t")
    )


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser.new_page(viewport={"width": 360, "height": 700})


def test_the_playground_by_keyboard_on_a_narrow_screen(client, page):
    hosts, faults = set(), []
    page.on("request", lambda request: hosts.add(httpx.URL(request.url).netloc))
    page.on("pageerror", faults.append)
    page.goto(client.url)
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type("sesame")
    page.keyboard.press("Shift+Tab")
    page.keyboard.type("12")
    page.select_option("#model", "smollm2")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".total")).to_have_count(3, timeout=60_000)
    assert page.locator("h2").all_text_contents() == ["Receiver alone", "Text-to-text", "Draft-KV"]
    asked = {
        field: user(f"{page.input_value(evidence)} {page.input_value('#prompt')}")
        for field, evidence in (("messages", "#own-evidence"), ("sharer_messages", "#evidence"))
    }
    expected = post(
        client, PARCEL | asked | {"max_tokens": 12, "max_draft_tokens": 12, "return_draft": True}
    )
    assert (
        page.locator("[data-method=draft_kv] .answer").text_content()
        == expected["choices"][0]["message"]["content"]
    )
    assert (
        page.locator("[data-method=draft_kv] details .draft").text_content()
        == expected["collaboration"]["draft"]
    )
    assert page.locator("[data-method=draft_kv] .bar span").count() >= 5
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    markup = '<img src=x onerror="window.ran=1"><b>bold</b>'
    chunk = json.dumps({"choices": [{"delta": {"content": markup, "draft": markup}}]})
    error = json.dumps({"error": {"message": markup}})
    page.route("**/v1/collaborate", lambda r: r.fulfill(body=f"data: {chunk}\n\ndata: {error}\n\n"))
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text(markup)).to_have_count(9)
    assert page.locator("main img, main b").count() == 0
    assert hosts == {httpx.URL(client.url).netloc} and not faults
