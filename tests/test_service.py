"""Admission, limits, cancellation and failure, with both methods on one engine."""

import asyncio
import logging
import random

import pytest
import torch

from kvmeld.engines.budget import Budget
from kvmeld.engines.embedded.scheduler import Scheduler
from kvmeld.events import RequestError
from support import (
    CASES,
    DEVICE,
    ask,
    ask_all,
    assert_idle,
    body_for,
    entry_for,
    greedy_of,
    make_service,
    user,
)

BRIDGED, FUSED = CASES["qwen3_to_qwen2_cap"], CASES["aligned_multi_turn"]
# The first two have the same models in opposite roles.
MIX = [BRIDGED, CASES["qwen2_to_qwen3_cap"], FUSED, CASES["two_sharers_parallel"]]
ENTRIES = [entry_for(case) for case in MIX]


@pytest.fixture(scope="module")
def service():
    return make_service(ENTRIES, max_model_len=200)


def refusal(service, body):
    with pytest.raises(RequestError) as raised:
        ask_all(service, [body])
    assert_idle(service)
    return raised.value


def test_scarce_memory_and_cancellation_lose_nothing():
    service = make_service(ENTRIES, max_running=6, page_size=4)
    service.engine.arena = Budget(700_000)
    for runner in service.engine.runners.values():
        runner.scheduler = Scheduler(pages=45, page_size=4, step_tokens=24)
    rng = random.Random(0)
    cases = [rng.choice(MIX) for _ in range(48)]

    async def run():
        tasks = [asyncio.create_task(ask(service, body_for(case))) for case in cases]
        for _ in range(16):
            for _ in range(rng.randrange(150)):
                await asyncio.sleep(0)
            rng.choice([task for task in tasks if not task.done()][:8]).cancel()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 300)

    results = asyncio.run(run())
    survivors = [(c, r) for c, r in zip(cases, results, strict=True) if hasattr(r, "tokens")]
    assert len(survivors) == len(cases) - sum(
        isinstance(r, asyncio.CancelledError) for r in results
    )
    assert 32 <= len(survivors) < 40
    assert all(reply.tokens == greedy_of(case) for case, reply in survivors)
    assert_idle(service)


@pytest.mark.parametrize("case", [BRIDGED, FUSED], ids=["draft_kv", "c2c"])
def test_cancelling_at_any_point_frees_everything_at_once(service, case):
    body = body_for(case) | {"max_draft_tokens": 3, "max_tokens": 3}

    async def cancel_after(turns):
        task = asyncio.create_task(ask(service, body))
        for _ in range(turns):
            await asyncio.sleep(0)
        cancelled = task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        assert_idle(service)
        return cancelled

    turns = 0
    while asyncio.run(cancel_after(turns)):
        turns += 1
    assert turns > 20


def test_a_failed_step_fails_its_requests_only(service, monkeypatch):
    def out_of_memory(batch):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(next(iter(service.engine.runners.values())), "decode", out_of_memory)
        ask_all(service, [body_for(BRIDGED)])
    assert ask_all(service, [body_for(BRIDGED)])[0].tokens == greedy_of(BRIDGED)


def test_a_full_queue_refuses_and_counts():
    service = make_service(ENTRIES[:1], max_running=1, max_waiting=2)

    async def run():
        tasks = [asyncio.create_task(ask(service, body_for(BRIDGED))) for _ in range(4)]
        await asyncio.sleep(0)
        return service.load(), await asyncio.gather(*tasks, return_exceptions=True)

    load, (first, _, third, fourth) = asyncio.run(run())
    assert (load.running, load.waiting) == (1, 2) and load.kv_usage > 0
    assert fourth.status == 429
    assert third.done.seconds["queue"] > first.done.seconds["draft"] > first.done.seconds["queue"]
    assert_idle(service)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"messages": user("river " * 300)}, "qwen2"),
        ({"sharer_messages": user("river " * 300)}, "qwen3"),
        ({"sharer_messages": user("river " * 10**6)}, "qwen3"),
        ({"max_tokens": 190}, "qwen2"),
        ({"max_draft_tokens": 190}, "qwen3"),
    ],
)
def test_context_errors_name_the_model(service, change, named):
    error = refusal(service, body_for(BRIDGED) | change)
    assert (error.status, error.code) == (400, "context_length_exceeded")
    assert f"{named} holds 200 tokens" in error.message


def test_defaults_fill_the_context(service):
    body = body_for(BRIDGED) | {"max_tokens": None, "max_draft_tokens": None}
    (reply,) = ask_all(service, [body])
    assert reply.done.prompt_tokens + len(reply.tokens) == 200
    assert reply.done.finish_reason == "length"


def test_a_hand_off_that_could_never_fit_is_refused(service, monkeypatch):
    monkeypatch.setattr(service.engine, "arena", Budget(1000))
    assert "room for 1000" in refusal(service, body_for(FUSED)).message


def test_an_empty_draft_leaves_the_receiver_alone(service, monkeypatch):
    tokenizer = service.pairs[BRIDGED["name"]].bridge.sharer.tokenizer.hf
    (capped,) = ask_all(service, [body_for(BRIDGED) | {"max_draft_tokens": 0}])
    first = tokenizer.convert_ids_to_tokens(BRIDGED["draft_ids"][0])
    monkeypatch.setitem(tokenizer._special_tokens_map, "pad_token", first)
    (padded,) = ask_all(service, [body_for(BRIDGED)])
    for reply in (capped, padded):
        assert (reply.done.draft_ids, reply.tokens) == ([], BRIDGED["receiver_only_greedy"])


def test_eos_ends_the_answer_unless_ignored(service):
    (reply,) = ask_all(service, [body_for(BRIDGED) | {"ignore_eos": False}])
    assert (reply.tokens, reply.done.finish_reason) == (BRIDGED["greedy"][:4], "stop")


def test_the_generation_config_supplies_omitted_values(service):
    body = body_for(BRIDGED) | {"max_tokens": 64}
    omitted, same, other = ask_all(
        service, [body | {"repetition_penalty": value} for value in (None, 1.1, 1.0)]
    )
    assert omitted.tokens == same.tokens != other.tokens


def test_a_seed_gives_the_same_sample_in_any_company(service):
    body = body_for(BRIDGED) | {"temperature": 1.5}
    (alone,) = ask_all(service, [body | {"seed": -7}])
    others = [body, body, body | {"seed": 7}, body | {"top_p": 0.9}]
    mixed, *rest = ask_all(service, [body | {"seed": -7}, *others])
    assert mixed.tokens == alone.tokens
    assert len({tuple(reply.tokens) for reply in [mixed, *rest]}) == 5
    assert mixed.done.draft_ids == BRIDGED["draft_ids"]


@pytest.mark.parametrize(
    ("case", "idle"), [(BRIDGED, set()), (FUSED, {"draft"})], ids=["draft_kv", "c2c"]
)
def test_stages_add_up(service, case, idle):
    seconds = dict(ask_all(service, [body_for(case)])[0].done.seconds)
    assert seconds.pop("total") == pytest.approx(sum(seconds.values()))
    assert {stage for stage, time in seconds.items() if time == 0} == idle


def test_entries_share_their_models(service):
    assert len(service.engine.runners) == 4


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the CPU compiles C++")
def test_it_serves_without_a_compiler(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("kvmeld"), "propagate", True)
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        service = make_service(ENTRIES[:1], compile=True)
    assert "decode uncompiled" in caplog.text
    assert ask_all(service, [body_for(BRIDGED)])[0].tokens == greedy_of(BRIDGED)
