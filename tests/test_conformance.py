"""The authors' logits and tokens, on an engine with small chunks and few pages."""

import pytest
import torch

from kvmeld.engines.interface import Job, Sampling
from kvmeld.methods.c2c import follow_plan
from kvmeld.methods.service import METHODS
from kvmeld.request import ChatRequest
from kvmeld_adapters.c2c import alignment
from kvmeld_adapters.c2c.alignment import plan_prompt
from support import (
    ALL_CASES,
    CASES,
    MODEL_CASES,
    ask_all,
    assert_logits,
    body_for,
    check_case,
    check_together,
    entry_for,
    greedy_of,
    make_service,
    model,
    plain_answer,
    run,
)

pytestmark = pytest.mark.any_engine

ENTRIES = [entry_for(case) for case in ALL_CASES.values()]


@pytest.fixture(scope="module")
def service(engine):
    return make_service(ENTRIES, engine)


@pytest.mark.parametrize("name", CASES)
def test_alone(service, name):
    check_case(CASES[name], *ask_all(service, [body_for(CASES[name])]))


def test_mixed_in_one_batch(service):
    check_together(service, list(CASES.values()))


@pytest.mark.parametrize("case", MODEL_CASES, ids=lambda case: case["model"])
def test_models(engine, case):
    lm = model(case["model"].removeprefix("models/"))
    assert lm.tokenizer.render(case["messages"]).ids == case["ids"]
    job = Job(lm, case["ids"], Sampling(16), score=range(lm.config.vocab_size))

    async def collect():
        return [output async for output in engine.run(job)]

    outputs = run(collect())
    assert_logits(torch.tensor([outputs[0].logprobs[i] for i in job.score]), case["logits"])
    assert [output.token for output in outputs] == case["greedy"]


@pytest.mark.parametrize("name", CASES)
def test_plain_baseline(service, name):
    case = CASES[name]
    answer = plain_answer(service, body_for(case))
    assert_logits(answer.first, case["logits"])
    assert (answer.tokens, answer.draft) == (greedy_of(case), case.get("draft_ids", []))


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
    pair = service.pairs[name]
    plan = plan_prompt(
        pair.sharer, pair.receiver, pair.aligner, request.conversation, request.prefix
    )
    assert plan == plan_of(CASES[name])


def test_special_tokens_from_their_ids(service, monkeypatch):
    case = ALL_CASES["aligned_special_tokens"]
    plan = plan_of(case)
    ((start, end, source),) = plan.fused
    translate = service.pairs[case["name"]].aligner.translate
    translated = [translate(token) for token in plan.receiver.ids[start:end]]
    assert translated == plan.sharer.ids[source : source + end - start]
    monkeypatch.setitem(METHODS, "c2c", lambda turn: follow_plan(turn, plan, []))
    check_case(case, *ask_all(service, [body_for(case)]))
