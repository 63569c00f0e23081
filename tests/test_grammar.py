"""An answer that must be JSON is valid, or else an error, on either engine."""

import asyncio
import json
import threading

import pytest

from kvmeld.engines import grammar
from kvmeld.events import Delta, RequestError
from kvmeld.request import ChatRequest
from support import GREEDY, ROOT, ask, assert_idle, make_service, model, run, user

QWEN3 = str(ROOT / "models/qwen3")
BODY = {"model": "m", "method": "receiver_only", "messages": user("x"), "temperature": 0}
any_engine = pytest.mark.any_engine


@pytest.fixture(scope="module")
def service(engine):
    return make_service([{"name": "m", "sharer": QWEN3, "receiver": QWEN3}], engine)


def strict(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def following(schema, **fields):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return BODY | {"response_format": response_format} | fields


def answer(service, body):
    events = []
    try:
        run(service.answer(ChatRequest.model_validate(body), events.append))
    finally:
        run(assert_idle(service))
    deltas = [event for event in events if isinstance(event, Delta)]
    assert deltas[-1].finish == "stop"
    return "".join(delta.text for delta in deltas)


@any_engine
@pytest.mark.parametrize("value", ["<think>", "a<|im_end|>", 2**53, 10**19, 0.1, [-1.5, "é"]])
def test_a_constant_is_written_as_it_is(service, value):
    assert json.loads(answer(service, following(strict(a={"const": value})))) == {"a": value}


@pytest.mark.parametrize("schema", [{"enum": [1, 2**53 + 1]}, {"const": {"a": [1e-30]}}])
def test_a_number_that_would_be_rounded_is_refused(service, schema):
    with pytest.raises(RequestError, match="would be rounded"):
        answer(service, following(schema))


def test_a_huge_bound_is_never_rounded_outward(service):
    low = 2**53 + 1
    assert low <= int(
        answer(service, following({"type": "integer", "minimum": low, "maximum": low + 9}))
    )
    with pytest.raises(RequestError, match="cannot be enforced"):
        answer(service, following({"type": "integer", "minimum": low, "maximum": low}))


@any_engine
def test_a_matcher_that_gives_up_midway_fails_the_request(service, capfd):
    branches = [strict(**{f"k{i}": {"const": i}}) for i in range(2100)]
    with pytest.raises(RequestError, match="cannot be enforced") as raised:
        answer(service, following(strict(a={"anyOf": branches})))
    assert raised.value.param == "response_format" and "k2099" not in capfd.readouterr().err


def test_a_stop_string_cannot_pass_off_half_an_answer(service):
    with pytest.raises(RequestError, match="cut the JSON"):
        answer(service, following(strict(a={"const": "one two"}), stop="two"))


@any_engine
@pytest.mark.parametrize("space", [" ", "\n"])
def test_a_model_that_wants_only_whitespace_still_answers(service, space):
    (token,) = model("qwen3").tokenizer.encode(space).ids
    body = following(strict(a={"const": 1}, b={"const": 2}), logit_bias={str(token): 100})
    text = answer(service, body)
    assert json.loads(text) == {"a": 1, "b": 2} and space in text and len(text) < 90


def test_a_schema_is_compiled_once_and_off_the_loop(service, monkeypatch):
    threads, compile_lark = [], grammar._matcher
    grammar._whitespace_options()

    def record(*arguments):
        threads.append(threading.current_thread())
        return compile_lark(*arguments)

    monkeypatch.setattr(grammar, "_matcher", record)
    answer(service, following({"const": 1}, n=4))
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_a_slow_mask_holds_up_only_its_own_answer(service, monkeypatch):
    begun, release, mask = threading.Event(), threading.Event(), grammar.Constraint._mask

    def slow_mask(constraint):
        begun.set()
        assert release.wait(60)
        return mask(constraint)

    async def beside():
        slow = asyncio.create_task(ask(service, following({"const": 7})))
        await asyncio.to_thread(begun.wait, 60)
        other = await ask(service, BODY | GREEDY | {"max_tokens": 3})
        assert len(other.tokens) == 3 and not slow.done()
        release.set()
        return await slow

    monkeypatch.setattr(grammar.Constraint, "_mask", slow_mask)
    assert run(beside()).text == "7"
