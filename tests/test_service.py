"""Admission, limits, cancellation and sampling, with both methods on one engine."""

import asyncio
import random
from contextlib import aclosing
from itertools import permutations

import pytest

from kvmeld.engines.budget import Budget
from kvmeld.engines.vllm.engine import VllmEngine
from kvmeld.events import RequestError
from kvmeld.methods.turn import Turn
from support import (
    CASES,
    GREEDY,
    ask,
    ask_all,
    assert_close,
    assert_idle,
    body_for,
    check_case,
    entry_for,
    make_service,
    model,
    plain_answer,
    random_entry,
    run,
    user,
)

pytestmark = pytest.mark.any_engine

BRIDGED, FUSED = CASES["qwen3_to_qwen2_cap"], CASES["aligned_multi_turn"]
# The first two have the same models in opposite roles.
MIX = [BRIDGED, CASES["qwen2_to_qwen3_cap"], FUSED, CASES["two_sharers_parallel"]]
ENTRIES = [entry_for(case) for case in MIX]


@pytest.fixture(scope="module")
def service(engine):
    return make_service(ENTRIES, engine)


def refusal(service, body):
    with pytest.raises(RequestError) as raised:
        ask_all(service, [body])
    run(assert_idle(service))
    return raised.value


def preemptions(engine):
    if isinstance(engine, VllmEngine):
        return sum(client.stats.preemptions for client in engine.clients.values())
    return sum(runner.scheduler.preemptions for runner in engine.runners.values())


def test_200_requests_with_a_third_cancelled_lose_nothing(engine, monkeypatch):
    monkeypatch.setattr(engine, "arena", Budget(2_500_000))
    service, rng = make_service(ENTRIES, engine, running=24), random.Random(0)
    cases, before, stages = rng.choices(MIX, k=200), preemptions(engine), []
    real_run = Turn.run

    async def run_and_cancel(turn, job, *names, **options):
        """Hang up on every third request: as one of its jobs starts, or after some outputs."""
        task, key = asyncio.current_task(), turn.request.seed

        def maybe_cancel(stage, chance):
            if key % 3 == 0 and not task.cancelling() and rng.random() < chance:
                stages.append(stage)
                asyncio.get_running_loop().call_later(rng.choice([0, 0.001]), task.cancel)

        maybe_cancel(names[0], 0.15)
        async with aclosing(real_run(turn, job, *names, **options)) as outputs:
            async for output in outputs:
                maybe_cancel(names[-1], 0.4 if names[-1] == "decode" else 0.02)
                yield output

    async def together():
        bodies = [body_for(case) | {"seed": key} for key, case in enumerate(cases)]
        tasks = [asyncio.create_task(ask(service, body)) for body in bodies]
        await asyncio.sleep(0)
        for queued in tasks[180::3]:
            queued.cancel()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 600)

    monkeypatch.setattr(Turn, "run", run_and_cancel)
    results = run(together())
    cancelled = [isinstance(result, asyncio.CancelledError) for result in results]
    for case, result, gone in zip(cases, results, cancelled, strict=True):
        if not gone:
            check_case(case, result)
    assert sum(cancelled) == sum(cancelled[::3]) >= 60
    assert set(stages) == {"sharer_prefill", "draft", "receiver_prefill", "decode"}
    assert preemptions(engine) > before
    run(assert_idle(service))


def test_a_warm_cache_changes_no_answer(engine, tmp_path):
    """One prompt, long enough to fill blocks, through each adapter and none, in every order."""
    sharer, receiver = model("qwen2"), model("qwen3")
    entries = [
        random_entry(tmp_path / name, name, sharer, receiver) for name in ("c2c", "draft_kv")
    ]
    service = make_service(entries, engine)
    for number, order in enumerate(permutations(range(3))):
        body = GREEDY | {"messages": user(f"{number} " + "river sea " * 30), "max_tokens": 4}
        bodies = [body | {"model": "c2c"}, body | {"model": "draft_kv"}]
        bodies += [bodies[0] | {"method": "receiver_only"}]
        bodies += [bodies[1] | {"sharer_messages": user("Another draft.")}]
        cold = [plain_answer(service, body) for body in bodies]
        for index in [*order, 3, *order]:
            (reply,) = ask_all(service, [bodies[index]])
            assert_close(reply.first, cold[index].first)
            assert reply.tokens == cold[index].tokens


def test_requests_wait_for_their_turn(engine):
    service = make_service(ENTRIES[:1], engine, running=1)

    async def together():
        tasks = [asyncio.create_task(ask(service, body_for(BRIDGED))) for _ in range(3)]
        await asyncio.sleep(0)
        return service.load(), await asyncio.gather(*tasks)

    load, (first, _, third) = run(together())
    assert (load.running, load.waiting) == (1, 2) and load.kv_usage > 0
    assert third.done.seconds["queue"] > first.done.seconds["draft"]
    run(assert_idle(service))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"messages": user("river " * 300)}, "qwen2"),
        ({"sharer_messages": user("river " * 300)}, "qwen3"),
        ({"sharer_messages": user("river " * 10**6)}, "qwen3"),
        ({"max_tokens": 250}, "qwen2"),
        ({"max_draft_tokens": 250}, "qwen3"),
    ],
)
def test_context_errors_name_the_model(service, change, named):
    error = refusal(service, body_for(BRIDGED) | change)
    assert (error.status, error.code) == (400, "context_length_exceeded")
    assert f"{named} holds 256 tokens" in error.message


def test_defaults_fill_the_context(service):
    body = body_for(BRIDGED) | {"max_tokens": None, "max_draft_tokens": 8}
    (reply,) = ask_all(service, [body])
    assert reply.done.prompt_tokens + len(reply.tokens) == 256
    assert reply.finish == "length"


def test_a_bridges_own_defaults(engine, tmp_path):
    defaults = {"evidence_prompt": "Read this.", "answer_ratio": 0.5}
    entry = random_entry(tmp_path / "b", "draft_kv", model("qwen2"), model("qwen3"), **defaults)
    asked, body = user("Where?"), GREEDY | {"model": "b", "max_tokens": None}
    told, other = ([{"role": "system", "content": text}, *asked] for text in ("Read this.", "No."))
    added, spelled, own, public, longer = ask_all(
        make_service([entry], engine),
        [body | {"messages": asked, "sharer_messages": m} for m in (asked, told, other, None)]
        + [body | {"messages": asked, "max_draft_tokens": 30}],
    )
    assert added.done.draft_ids == spelled.done.draft_ids
    assert added.done.draft_ids not in (own.done.draft_ids, public.done.draft_ids)
    assert (len(added.tokens), len(longer.tokens)) == (10, 15)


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
    assert (reply.tokens, reply.finish) == (BRIDGED["greedy"][:4], "stop")


def test_the_generation_config_supplies_omitted_values(service):
    body = body_for(BRIDGED) | {"max_tokens": 64}
    omitted, same, other = ask_all(
        service, [body | {"repetition_penalty": value} for value in (None, 1.1, 1.0)]
    )
    assert omitted.tokens == same.tokens != other.tokens


def test_a_seed_gives_the_same_sample_in_any_company(service):
    body = body_for(BRIDGED) | {"temperature": 1.5}
    (alone,) = ask_all(service, [body | {"seed": -7}])
    others = [body, body, body | {"seed": 7}, body | {"top_p": 0.9, "top_k": 10**30, "min_p": 0.01}]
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
