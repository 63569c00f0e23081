"""The authors' logits and tokens, however the engine happens to schedule the work."""

import asyncio
from contextlib import aclosing

import pytest
import torch

from kvmeld.engines.embedded.compiled import CompiledDecode
from kvmeld.engines.embedded.engine import EmbeddedEngine, EngineOptions
from kvmeld.engines.embedded.graphs import GraphedDecode
from kvmeld.engines.embedded.scheduler import Scheduler
from kvmeld.engines.interface import Job, Sampling
from kvmeld.methods.c2c import follow_plan, make_plan
from kvmeld.methods.service import METHODS
from kvmeld.request import ChatRequest
from kvmeld_adapters.c2c import alignment
from support import (
    ALL_CASES,
    CASES,
    DEVICE,
    MODEL_CASES,
    ask_all,
    assert_close,
    body_for,
    entry_for,
    greedy_of,
    make_service,
    model,
    plain_answer,
)

ENTRIES = [entry_for(case) for case in ALL_CASES.values()]


@pytest.fixture(scope="module")
def service():
    return make_service(ENTRIES)


def check(case, reply):
    assert_close(reply.logits, case["logits"])
    assert reply.tokens == greedy_of(case)
    assert reply.done.draft_ids == case.get("draft_ids", [])


def check_all_together(service):
    for runner in service.engine.runners.values():
        runner.model.pool.fill_(torch.nan)  # nothing may read what it has not written
    cases = list(CASES.values())
    bodies = [body_for(case) for case in cases]
    replies = ask_all(service, bodies + [body | {"method": "receiver_only"} for body in bodies])
    for case, together, alone in zip(cases, replies, replies[len(cases) :], strict=False):
        check(case, together)
        assert_close(alone.logits, case["receiver_only_logits"])
        assert alone.tokens == case["receiver_only_greedy"]


@pytest.mark.parametrize("name", CASES)
def test_alone(service, name):
    check(CASES[name], *ask_all(service, [body_for(CASES[name])]))


@pytest.mark.parametrize("name", CASES)
def test_plain_baseline(service, name):
    case = CASES[name]
    answer = plain_answer(service, body_for(case))
    assert_close(answer.logits, case["logits"])
    assert (answer.tokens, answer.draft) == (greedy_of(case), case.get("draft_ids", []))


@pytest.mark.parametrize(("page_size", "step_tokens"), [(16, 256), (1, 7), (4, 1), (3, 64)])
def test_mixed_in_one_batch(page_size, step_tokens):
    check_all_together(make_service(ENTRIES, page_size=page_size, step_tokens=step_tokens))


def test_mixed_when_pages_run_out(monkeypatch):
    preempted, preempt = [], Scheduler._preempt

    def spy(self, sequence):
        preempted.append(sequence.job)
        preempt(self, sequence)

    monkeypatch.setattr(Scheduler, "_preempt", spy)
    service = make_service(ENTRIES, page_size=2)
    for runner in service.engine.runners.values():
        runner.scheduler = Scheduler(pages=112, page_size=2, step_tokens=32)
    check_all_together(service)
    assert any(job.side for job in preempted)
    assert any(job.capture for job in preempted)
    assert any(job.resume is not None for job in preempted)


def test_compiled():
    service = make_service(ENTRIES, compile=True)
    for runner in service.engine.runners.values():
        assert isinstance(runner.decode, CompiledDecode | GraphedDecode)
    check_all_together(service)
    for case in CASES.values():
        check(case, *ask_all(service, [body_for(case)]))


@pytest.mark.parametrize("page_size", [16, 3])
@pytest.mark.parametrize("case", MODEL_CASES, ids=lambda case: case["model"])
def test_models(case, page_size):
    lm = model(case["model"].removeprefix("models/"))
    assert lm.tokenizer.render(case["messages"]).ids == case["ids"]
    options = EngineOptions(DEVICE, torch.float32, 2**24, None, 1, page_size, page_size + 2, False)
    job = Job(lm, case["ids"], Sampling(16), score=range(lm.config.vocab_size))

    async def run():
        async with aclosing(EmbeddedEngine({lm: []}, options).run(job)) as outputs:
            return [output async for output in outputs]

    outputs = asyncio.run(run())
    assert_close(torch.tensor(outputs[0].scores), case["logits"])
    assert [output.token for output in outputs] == case["greedy"]


def unpadded(case, role):
    kept = [i for i, visible in enumerate(case[f"{role}_mask"]) if visible]
    return alignment.Tokens([case[f"{role}_ids"][i] for i in kept], kept)


def plan_of(case):
    receiver, sharer = unpadded(case, "receiver"), unpadded(case, "sharer")
    fused = []
    for start, end, is_fused in case["sections"]:
        if is_fused:
            own, source = receiver.positions.index(start), sharer.positions.index(start)
            fused.append(alignment.Section(own, own + end - start, source))
    return alignment.Plan(receiver, sharer, fused)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "sections" in case])
def test_token_plan(service, name):
    request = ChatRequest.model_validate(body_for(CASES[name]))
    plan = make_plan(service.pairs[name], request, lambda lm, *text: lm.tokenizer.render(*text))
    assert plan == plan_of(CASES[name])


def test_special_tokens_from_their_ids(service, monkeypatch):
    case = ALL_CASES["aligned_special_tokens"]
    plan = plan_of(case)
    ((start, end, source),) = plan.fused
    translate = service.pairs[case["name"]].aligner.translate
    translated = [translate(token) for token in plan.receiver.ids[start:end]]
    assert translated == plan.sharer.ids[source : source + end - start]
    monkeypatch.setitem(METHODS, "c2c", lambda turn: follow_plan(turn, plan))
    check(case, *ask_all(service, [body_for(case)]))
