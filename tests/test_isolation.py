"""One request does not hold up the others, and a broken engine does not look healthy."""

import asyncio
import threading
from contextlib import AsyncExitStack

import pytest

from kvmeld.engines.budget import Budget
from kvmeld.engines.embedded import runner as runner_module
from kvmeld.events import Delta, RequestError
from kvmeld.request import ChatRequest
from kvmeld_adapters.chat import ChatTokenizer
from support import CASES, ask, assert_idle, body_for, entry_for, greedy_of, make_service, run, user

BRIDGED, FUSED = CASES["qwen3_to_qwen2_cap"], CASES["aligned_first"]
ALONE = body_for(BRIDGED) | {"method": "receiver_only", "max_tokens": 2}


@pytest.fixture(scope="module")
def service(engine):
    return make_service([entry_for(BRIDGED), entry_for(FUSED)], engine)


def start(service, body, events):
    return asyncio.create_task(service.answer(ChatRequest.model_validate(body), events.append))


def test_requests_for_many_answers_leave_room_and_count_as_many():
    service = make_service([entry_for(BRIDGED)], running=8, max_running=8)

    async def crowd():
        many = [start(service, ALONE | {"n": 2, "max_tokens": 200}, []) for _ in range(4)]
        await asyncio.sleep(0)
        load = service.load()
        await ask(service, ALONE)
        assert not any(task.done() for task in many)
        for task in many:
            task.cancel()
        await asyncio.wait(many)
        return load

    assert run(crowd())[:2] == (6, 2)
    run(assert_idle(service))


def test_a_short_prompt_does_not_wait_for_a_long_one(service):
    runner = service.engine.runners[service.pairs[BRIDGED["name"]].receiver]

    async def compete():
        waiting = start(service, ALONE | {"messages": user("old key " * 30)}, [])
        await asyncio.sleep(0)
        await ask(service, ALONE | {"messages": user("x"), "max_tokens": 1})
        (unfinished,) = runner.scheduler.running
        assert unfinished.computed < len(unfinished.job.ids)
        await waiting

    run(compete())


def test_more_answers_than_slots_take_turns(engine):
    service, events = make_service([entry_for(BRIDGED)], engine, running=2), []

    async def answer():
        await start(service, ALONE | {"n": 5, "max_tokens": 12}, events)

    run(answer())
    deltas = [event for event in events if isinstance(event, Delta)]
    assert sorted(delta.choice for delta in deltas if delta.finish) == [0, 1, 2, 3, 4]
    first_end = next(i for i, delta in enumerate(deltas) if delta.finish)
    assert {delta.choice for delta in deltas[:first_end]} <= {0, 1}


def test_small_claims_overtake_a_large_one_but_cannot_starve_it():
    budget, order = Budget(4), []

    async def claim(amount):
        async with budget.hold(amount):
            order.append(amount)

    async def compete():
        async with AsyncExitStack() as held:
            await held.enter_async_context(budget.hold(2))
            claims = [asyncio.create_task(claim(amount)) for amount in (4, 3, 1, 1, 1, 1, 1)]
            await asyncio.sleep(0)
            claims.pop(1).cancel()
            await asyncio.sleep(0)
        await asyncio.gather(*claims)

    run(compete())
    assert (order, budget.used) == ([1, 1, 1, 1, 4, 1], 0)


@pytest.mark.parametrize(
    "change",
    [
        {"messages": user("") * 65},
        {"chat_template_kwargs": {"x": "y"}},
        {"messages": [{"role": "user", "content": "x", "tool_call_id": "y"}]},
    ],
    ids=["messages", "variables", "tool_call_id"],
)
@pytest.mark.parametrize(
    ("case", "method"),
    [(BRIDGED, m) for m in ("draft_kv", "route", "receiver_only", "sharer_only", "t2t")]
    + [(FUSED, "c2c"), (FUSED, "t_c2c")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_large_requests_prompts_are_rendered_off_the_loop_and_once(
    service, monkeypatch, case, method, change
):
    calls, apply_template = [], ChatTokenizer.apply_template

    def record(tokenizer, messages, *rest):
        calls.append((threading.current_thread(), repr((tokenizer, messages))))
        return apply_template(tokenizer, messages[-1:], *rest)  # so that it fits

    monkeypatch.setattr(ChatTokenizer, "apply_template", record)
    body = body_for(case) | {"method": method, "route_threshold": 0, "messages": user("x")}
    run(ask(service, body | {"max_tokens": 1, "max_draft_tokens": 2} | change))
    threads, prompts = zip(*calls, strict=True)
    assert threading.current_thread() not in threads and len(set(prompts)) == len(prompts)


def test_every_part_of_a_message_counts_against_the_context(service):
    messages = [{"role": "user", "content": "x", "tool_call_id": "y" * 10_000}]
    with pytest.raises(RequestError, match="characters cannot fit"):
        run(ask(service, ALONE | {"messages": messages}))


@pytest.mark.parametrize("case", [BRIDGED, FUSED], ids=["side memory", "resumed"])
def test_copies_of_a_requests_kv_are_spread_over_steps(service, monkeypatch, case):
    runner, events, fills = service.engine.runners[service.pairs[case["name"]].receiver], [], []
    fill, step = runner.model.fill, runner.step
    monkeypatch.setattr(runner_module, "_FILL_TOKENS", 1)
    monkeypatch.setattr(runner, "step", lambda: fills.append([]) or step())
    monkeypatch.setattr(runner.model, "fill", lambda s: fills[-1].append(s) or fill(s))
    request = ChatRequest.model_validate(body_for(case) | {"n": 3, "max_tokens": 4})
    run(service.answer(request, events.append))
    assert max(map(len, fills)) == 1
    for choice in range(3):
        own = [e.token for e in events if isinstance(e, Delta) and e.choice == choice]
        assert own == greedy_of(case)[:4]
    run(assert_idle(service))


def fail(*arguments):
    raise RuntimeError("a fault")


@pytest.mark.parametrize("fault", ["one step", "every step", "the loop"])
def test_the_engine_reports_a_failure_only_if_it_cannot_go_on(fault):
    service = make_service([entry_for(BRIDGED)])
    engine = service.engine
    runner = engine.runners[service.pairs[BRIDGED["name"]].receiver]
    forward, faults = runner.forward, [fail]
    if fault == "the loop":
        runner.scheduler.schedule = fail
    elif fault == "every step":
        runner.forward = fail
    else:
        runner.forward = lambda batch: (faults.pop() if faults else forward)(batch)

    async def watch():
        failure = asyncio.create_task(engine.wait_for_failure(25))
        with pytest.raises(RuntimeError, match="a fault"):
            await ask(service, ALONE)
        if fault == "one step":
            await ask(service, ALONE | {"max_tokens": 8})
            await assert_idle(service)
            assert failure.cancel()
        else:
            await failure

    run(asyncio.wait_for(watch(), 60))
