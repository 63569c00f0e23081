"""What is particular to the embedded engine: its pages, its compiler and its step."""

import asyncio
import logging
from dataclasses import replace

import pytest
import torch

from kvmeld.engines.embedded.graphs import GraphedSteps
from kvmeld.engines.embedded.one_token import OneTokenSteps
from kvmeld.engines.embedded.pages import Pages
from kvmeld.engines.embedded.scheduler import Scheduler
from kvmeld.engines.embedded.speculation import MOST_GUESSES
from kvmeld.engines.interface import Job, Sampling
from kvmeld_kernels import paged
from support import (
    CASES,
    DEVICE,
    GREEDY,
    ask,
    ask_all,
    assert_close,
    assert_idle,
    body_for,
    check_case,
    check_together,
    entry_for,
    greedy_of,
    make_service,
    model,
    noisy_twin,
    plain_answer,
    random_entry,
    run,
    user,
)

BRIDGED, FUSED = CASES["qwen3_to_qwen2_cap"], CASES["aligned_multi_turn"]
ENTRIES = [entry_for(case) for case in CASES.values()]


@pytest.fixture(scope="module")
def service():
    return make_service([entry_for(BRIDGED), entry_for(FUSED)])


def check_all_together(service):
    for runner in service.engine.runners.values():
        runner.scheduler.pages = Pages(runner.scheduler.pages.total + 1)  # with no prefix cached
        runner.model.pool.fill_(torch.nan)  # nothing may read what it has not written
    check_together(service, list(CASES.values()))


@pytest.mark.parametrize(("page_size", "step_tokens"), [(16, 4096), (1, 7), (4, 1), (3, 64)])
def test_any_page_and_chunk_size(page_size, step_tokens):
    check_all_together(make_service(ENTRIES, page_size=page_size, step_tokens=step_tokens))


def test_every_kind_of_job_survives_preemption(monkeypatch):
    preempted, preempt = [], Scheduler._preempt

    def spy(self, sequence):
        preempted.append(sequence.job)
        preempt(self, sequence)

    monkeypatch.setattr(Scheduler, "_preempt", spy)
    service = make_service(ENTRIES, page_size=2)
    for runner in service.engine.runners.values():
        runner.scheduler = Scheduler(Pages(112), page_size=2, step_tokens=32)
    check_all_together(service)
    assert any(job.side for job in preempted)
    assert any(job.capture for job in preempted)
    assert any(job.resume is not None for job in preempted)


def check_compiled(cases, **options):
    service = make_service([entry_for(case) for case in cases], compile=True, **options)
    for runner in service.engine.runners.values():
        assert isinstance(runner.forward, OneTokenSteps | GraphedSteps)
        assert all(layer.func.__name__ == "run" for layer in runner.model.layers)
        runner.model.pool.fill_(torch.nan)
    check_together(service, cases)
    for case in cases:
        check_case(case, *ask_all(service, [body_for(case)]))


def test_compiled():
    """On a CPU each model takes half a minute to compile, so this takes two of them."""
    names = [name for name in CASES if name.startswith(("qwen2_to_qwen3", "same_tokenizer_multi"))]
    check_compiled([CASES[name] for name in (CASES if DEVICE.type == "cuda" else names)])


def test_compiled_with_sliding_windows(tmp_path):
    entry = random_entry(tmp_path / "own", "draft_kv", *[model("gemma3")] * 2, paced_layers=[1])
    service, body = make_service([entry], compile=True), GREEDY | {"model": "own"}
    bodies = [body | {"messages": user("river sea " * count)} for count in (1, 20, 30)]
    replies = [*ask_all(service, bodies[:2]), *ask_all(service, bodies[2:])]
    assert [r.tokens for r in replies] == [plain_answer(service, body).tokens for body in bodies]


def test_long_rows_are_read_in_tiles(monkeypatch):
    monkeypatch.setattr(paged, "_TILE_SCORES", 200)
    monkeypatch.setattr(paged, "_TILE_QUERIES", 5)
    check_all_together(make_service(ENTRIES))


def test_a_step_never_has_more_sequences_than_its_largest_graph():
    service = make_service([entry_for(BRIDGED)], max_running=3)
    runner, sizes = service.engine.runners[service.pairs[BRIDGED["name"]].receiver], set()
    runner.forward = lambda b: sizes.add(len(b.reads[None].table)) or runner.model.forward(b)
    check_together(service, [BRIDGED] * 5)
    assert max(sizes) == 3


def test_entries_share_their_models(service):
    assert len(service.engine.runners) == 3


@pytest.mark.parametrize("case", [BRIDGED, FUSED], ids=["draft_kv", "c2c"])
def test_cancelling_at_any_point_frees_everything_at_once(service, case):
    body = body_for(case) | {"max_draft_tokens": 3, "max_tokens": 3}

    async def cancel_after(turns):
        task = asyncio.create_task(ask(service, body))
        for _ in range(turns):
            await asyncio.sleep(0)
        cancelled = task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await assert_idle(service)
        return cancelled

    turns = 0
    while run(cancel_after(turns)):
        turns += 1
    assert turns > 20


def test_a_failed_step_fails_its_requests_only(service, monkeypatch):
    def out_of_memory(batch):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(next(iter(service.engine.runners.values())), "forward", out_of_memory)
        ask_all(service, [body_for(BRIDGED)])
    assert ask_all(service, [body_for(BRIDGED)])[0].tokens == greedy_of(BRIDGED)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the CPU compiles C++")
def test_it_serves_without_a_compiler(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("kvmeld"), "propagate", True)
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        service = make_service([entry_for(BRIDGED)], compile=True)
    assert "run uncompiled" in caplog.text
    assert ask_all(service, [body_for(BRIDGED)])[0].tokens == greedy_of(BRIDGED)


def test_a_prefix_is_computed_once_even_by_requests_that_arrive_together():
    service = make_service([entry_for(BRIDGED)], page_size=4, step_tokens=16)
    body = body_for(BRIDGED) | {"sharer_messages": user("river sea " * 20)}
    cold, beside = ask_all(service, [body, body])
    assert cold.tokens == beside.tokens == plain_answer(service, body).tokens
    assert cold.done.work["sharer"].cached < 16 < beside.done.work["sharer"].cached
    drafted = {"role": "assistant", "content": "So."}
    later = body | {"sharer_messages": [*body["sharer_messages"], drafted, *user("And?")]}
    (warm,) = ask_all(service, [later])
    assert warm.tokens == plain_answer(service, later).tokens
    assert warm.done.work["sharer"].cached >= cold.done.work["sharer"].prompt - 12
    assert warm.done.work["receiver"].cached == 0  # its KV depends on the draft


def test_idle_pages_are_few_and_the_oldest_go_first():
    pages = Pages(5, most_idle=2)
    held = [pages.take() for _ in range(3)]
    for key, page in zip(b"abc", held, strict=True):
        pages.publish(key, page, key - 1, [key])
    pages.release(held)
    assert pages.free == 4 and [pages.share(key) for key in b"abc"] == [*held[:2], None]
    assert [pages.after(key)[1] for key in b"ab"] == [[ord("b")], ()]


def test_a_prefix_is_shared_up_to_its_last_token():
    service = make_service([entry_for(BRIDGED)])
    first, second = (
        body_for(BRIDGED) | {"sharer_messages": user("river sea " * 9 + end * 20)}
        for end in ("old ", "key ")
    )
    render = service.pairs[BRIDGED["name"]].sharer.tokenizer.render
    ids = (render(body["sharer_messages"]).ids for body in (first, second))
    shared = next(i for i, (a, b) in enumerate(zip(*ids, strict=False)) if a != b)
    ask_all(service, [first])
    (warm,), cold = ask_all(service, [second]), plain_answer(service, second)
    assert shared % 16 and warm.done.work["sharer"].cached == shared
    assert_close(warm.first, cold.first)
    assert (warm.done.draft_ids, warm.tokens) == (cold.draft, cold.tokens)


@pytest.mark.parametrize("wrong_at", [None, 0, 3, 9])
@pytest.mark.parametrize("sampling", [Sampling(20), Sampling(20, temperature=1, seed=1)])
def test_expected_tokens_are_checked_in_bulk_and_change_nothing(service, sampling, wrong_at):
    async def outputs(job):
        return [output async for output in service.engine.run(job)]

    job = Job(model("qwen3"), [5, 6, 7], sampling)
    tokens = [output.token for output in run(outputs(job))]
    expected = [token + (index == wrong_at) for index, token in enumerate(tokens)]
    checked = run(outputs(replace(job, expected=expected)))
    assert [output.token for output in checked] == tokens
    assert sum(o.accepted for o in checked) == {None: 16, 0: 15, 3: 2, 9: 7}[wrong_at]


@pytest.mark.parametrize(
    "options", [{"page_size": 1}, {"compile": True}], ids=["pages", "compiled"]
)
def test_speculation_changes_no_draft_and_stops_where_it_fails(tmp_path, options):
    """A noisy copy of the sharer guesses well, and the receiver, which is unrelated, badly."""
    twin = noisy_twin("qwen2", tmp_path / "twin")
    entry = random_entry(
        tmp_path / "paced", "draft_kv", model("qwen2"), model("qwen3"), paced_layers=[1]
    )
    service = make_service(
        [entry, {"name": "twin", "sharer": str(twin), "receiver": str(twin)}], **options
    )
    pair, body = service.pairs["paced"], GREEDY | {"model": "paced", "max_draft_tokens": 60}
    bodies = [
        body | {"messages": user(text)} for text in ("river", "old bank", "key", *["river"] * 3)
    ]
    expected = [(a.tokens, a.draft) for a in (plain_answer(service, body) for body in bodies)]

    def speculate(speculator, count):
        service.pairs["paced"] = replace(pair, speculator=speculator)
        replies = ask_all(service, bodies[:count])
        assert [(reply.tokens, reply.done.draft_ids) for reply in replies] == expected[:count]
        return replies[0].done.work["sharer"]

    good = service.pairs["twin"].receiver
    assert 20 < (work := speculate(good, 1)).accepted < work.guessed
    assert speculate(good, 3).accepted > 20 and speculate(good, 6).guessed < 10
    assert 0 < speculate(pair.receiver, 1).guessed <= 24 + MOST_GUESSES
