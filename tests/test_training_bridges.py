"""Training bridges on the conformance models."""

import random
from types import SimpleNamespace

import pytest
import torch

from kvmeld.methods.drafts import draft_job, make_messages
from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.config import BridgeConfig
from kvmeld_adapters.draft_kv.paper import PaperBridge
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.messages import Ask
from kvmeld_adapters.training.bridge import warm_start
from kvmeld_adapters.training.bridge.targets import Setup
from kvmeld_adapters.training.learner import Example
from kvmeld_adapters.training.loop import is_eligible
from kvmeld_adapters.training.recipe import Selection, Stage, WarmStart
from kvmeld_adapters.training.steps import Losses, Steps
from kvmeld_kernels import dense
from support import (
    CASES,
    DEVICE,
    GREEDY,
    ROOT,
    ask_all,
    assert_close,
    make_service,
    model,
    plain_answer,
    run,
    start_embedded,
    user,
)
from trainer import BRIDGE


def messages(lm, asks, layers):
    return run(make_messages(start_embedded({lm: []}), lm, asks, layers))


@pytest.mark.parametrize("name", ["qwen2_to_qwen3_private_eos", "llama_to_qwen2_eos"])
def test_trainings_forward_pass_gives_the_authors_logits(name):
    case = CASES[name]
    sharer, receiver = (
        model(case[role].removeprefix("models/")) for role in ("sharer", "receiver")
    )
    bridge = load_adapter(str(ROOT / case["bridge"])).to(DEVICE, torch.float32)
    asks = [
        Ask(case["sharer_prompt_ids"], forced, 24) for forced in (None, case["draft_ids"], [5, 6])
    ]
    drafted, forced, other = messages(sharer, asks, bridge.sharer_layers)
    assert drafted.ids == case["draft_ids"]
    assert_close(forced.kv, drafted.kv)
    items = [
        dense.Item(ids, 1, side=bridge.side_memory(bridge(sent.kv), sent.ids, ids, 0))
        for ids, sent in (([1] * 99, other), (case["receiver_ids"], drafted))
    ]
    logits = dense.forward(receiver.load_hooked(DEVICE, torch.float32), items).logits
    assert_close(logits[1], case["logits"])


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
@torch.no_grad()
def test_the_warm_start_recovers_the_receivers_own_kv(name):
    lm, layers, rng = model(name), [1, 3], random.Random(0)
    asks = [Ask((7, 8), rng.choices(range(500), k=30)) for _ in range(12)]
    held_out, *sent = messages(lm, asks, layers)
    batch = [(Example([7, 8], m.ids, None, None), m, [(i, i) for i in range(30)]) for m in sent]
    bridge = PaperBridge(BridgeConfig(sharer=lm.spec, receiver=lm.spec, layer_map={1: 1, 3: 3}))
    decoder = lm.load_hooked(DEVICE, torch.float32)
    warm_start.fit(bridge.to(DEVICE), decoder, [batch], [], WarmStart(ridge=1e-7, gate_logit=20))
    for layer, (keys, values), own in zip(layers, bridge(held_out.kv), held_out.kv, strict=True):
        assert_close(torch.stack([decoder.norm_keys(layer, keys), values]).detach(), own, 0.02)


@pytest.mark.parametrize(
    ("sharer", "changes", "paced"),
    [
        ("llama", {"bridge__paced": 1}, 0),  # across tokenizers
        ("qwen2", {"bridge__paced": 1}, 1),
        ("llama", {"bridge__source": "prompt"}, 0),
        ("llama", {"bridge__warm_start": "null", "stages__first__key": True}, 0),
    ],
)
def test_a_bridge_learns_and_serves_what_was_trained(train, learners, sharer, changes, paced):
    train("new", BRIDGE, sharers=[sharer], **changes)
    matched, _, alone = train.losses("new", "first")
    assert matched < alone - 0.3
    service = make_service([train.entry("new")])
    pair = service.pairs["new"]
    assert len(pair.bridge.adapter.paced_layers) == paced
    body = GREEDY | {"model": "new", "messages": user("river sea")}
    helped, alone = ask_all(service, [body, body | {"method": "receiver_only"}])
    assert plain_answer(service, body).tokens == helped.tokens != alone.tokens

    prompt = tuple(pair.sharer.tokenizer.render(body["messages"]).ids)
    ask = Ask((), prompt) if "bridge__source" in changes else Ask(prompt, None, 8)
    example = Example(
        pair.receiver.tokenizer.render(body["messages"]).ids, helped.tokens, Setup(), ask
    )
    assert_close(learners[0].losses([example]).detach(), [-sum(helped.logprobs)], 1e-3)


def test_the_paced_warm_start_alone_spells_the_message(train):
    stages = {"first": BRIDGE["stages"]["first"] | {"updates": 0}}
    for paced in (0, 2):
        train(f"paced{paced}", BRIDGE | {"stages": stages}, sharers=["qwen2"], bridge__paced=paced)
    assert train.losses("paced2", "first")[0] < train.losses("paced0", "first")[0] - 0.5


def test_reconstruction_ends_with_a_key_and_is_never_shown_its_row(train, learners):
    train("new", BRIDGE, stages__first__key=True, stages__first__updates=0)
    examples, tokenizer = learners[0].pools["first"].taught, model("qwen3").tokenizer
    keys = {tokenizer.decode(example.target).partition("key: ")[2] for example in examples}
    assert len(keys) == len(examples) == 24
    assert len({tuple(example.prompt) for example in examples}) == 1


@pytest.mark.parametrize(("evidence", "shown"), [("split", False), ("both", True)])
def test_evidence_is_private_unless_it_is_public(train, learners, evidence, shown):
    train("new", BRIDGE, stages__third__evidence=evidence, stages__third__kinds="{evidence: 1}")
    for example in learners[0].pools["third"].taught:
        assert (
            "\n\n"
            in model("llama").tokenizer.decode(example.message.prompt).partition("user")[2].strip()
        )
        assert (
            "\n\n" in model("qwen3").tokenizer.decode(example.prompt).partition("assistant")[0]
        ) == shown


def test_training_further_starts_from_the_given_bridge(train):
    train("first", BRIDGE, sharers=["qwen2"], bridge__paced=1)
    stage = BRIDGE["stages"]["first"] | {"learning_rate": 1e-12, "gate_learning_rate": 1e-12}
    recipe = {"stages": {"more": stage | {"updates": 1, "scramble": 0.5}}}
    train("second", recipe, "--start-from", train.folder / "first", sharers=["qwen2"])
    first, second = (load_adapter(str(train.folder / name)) for name in ("first", "second"))
    torch.testing.assert_close(second.state_dict(), first.state_dict())


def test_the_guard_pushes_only_on_examples_that_a_wrong_message_harms():
    module = torch.nn.Linear(4, 1, bias=False)  # a loss for each message
    module.weight.data[0] = torch.tensor([1.0, 3.0, 4.0, 2.3])
    learner = SimpleNamespace(
        module=module,
        losses=lambda batch: module.weight[0, [e.message for e in batch]],
        losses_alone=lambda batch: torch.full([len(batch)], 2.2),
    )
    batch = [Example([0], [0] * 4, None, 0, donor=2), Example([0], [0] * 2, None, 1, donor=3)]
    stage = Stage(objective="task", rows=1, updates=1)
    steps = Steps(learner, SimpleNamespace(num_processes=1, process_index=0), 1)
    assert steps.update(steps.optimizer(stage), 0, stage, batch) == (1 / 4 + 3 / 2) / 2
    assert_close(module.weight.grad[0], [1 / 8, 1 / 4, 0.1 / 8, 0], 1e-6)


def test_a_snapshot_must_keep_reconstruction():
    before = Losses(0.74, 9, 3.71)
    assert is_eligible(Selection(), before, before._replace(matched=0.81))
    assert not is_eligible(Selection(), before, before._replace(matched=0.82))
    weak = Losses(3.0, 9, 3.5)  # within a tenth of its loss, but not of its lead
    assert not is_eligible(Selection(), weak, weak._replace(matched=3.1))


@pytest.mark.parametrize(("reconstruction", "kept"), [([1, 1, 2, 1], 33), ([1, 2, 2, 2], None)])
def test_the_best_eligible_snapshot_is_kept(train, monkeypatch, reconstruction, kept):
    """The calibration loss is best at the second snapshot, which is never eligible."""
    weights, task, first = [], iter([2, 1, 3, 3, 9]), iter([9, *reconstruction, 9, 9])

    def evaluate(self, stage, examples):
        weights.append(self.learner.module.bridge.gate_logit.detach().clone())
        return Losses(
            next({"task": task, "reconstruction": first}.get(stage.objective, iter([9]))), 9, 9
        )

    monkeypatch.setattr(Steps, "evaluate", evaluate)
    result = train("new", BRIDGE, stages__third__select="{}")
    assert f"third keeps {f'update {kept}' if kept else 'its first weights'}" in result.stderr
    assert torch.equal(
        load_adapter(str(train.folder / "new")).gate_logit, weights[3 if kept else 2].cpu()
    )


def test_the_overfit_check_leaves_no_trace_or_stops_the_run(train):
    train("plain", BRIDGE)
    train("checked", BRIDGE, overfit_check="{examples: 4, updates: 25}")
    assert train.weights("checked") == train.weights("plain")
    with pytest.raises(InputError, match="overfit check failed"):
        train("hopeless", BRIDGE, overfit_check="{updates: 1, gain: 0.9}")
    assert not list(train.folder.glob("hopeless*"))


def test_pacing_teaches_only_the_paced_layers(train):
    first = {"first": BRIDGE["stages"]["first"] | {"updates": 2}}
    pacing = {"last": {"objective": "pacing", "updates": 5, "learning_rate": 0.01}}
    for name, stages in ("before", first), ("after", first | pacing):
        train(name, BRIDGE | {"stages": stages}, sharers=["qwen2"], bridge__paced=1)
    before, after = (load_adapter(str(train.folder / name)) for name in ("before", "after"))
    assert torch.equal(before.weight, after.weight)
    assert (before.gate_logit != after.gate_logit).any(1).tolist() == before.is_paced
    assert train.losses("after", "last")[0] < train.losses("before", "first")[0]


def test_drafts_and_targets_end_with_the_token_that_the_template_writes(train, learners):
    gemma = model("gemma3")
    end = gemma.tokenizer.hf.convert_tokens_to_ids("<end_of_turn>")
    assert end != gemma.tokenizer.hf.eos_token_id
    assert {end, gemma.tokenizer.hf.eos_token_id} <= draft_job(gemma, [1], 9).sampling.stop_ids
    recipe = {"stages": {"first": BRIDGE["stages"]["first"] | {"updates": 0}}}
    train("new", recipe, sharers=["gemma3"], receivers=["gemma3"])
    examples = learners[0].pools["first"].taught
    assert {e.target[-1] for e in examples} == {e.message.forced[-1] for e in examples} == {end}


def test_a_draft_is_taught_in_its_own_tokens(train, learners):
    train("new", BRIDGE, sharers=["qwen2"], stages__second__target="draft")
    examples, tokenizer = learners[0].pools["second"].taught, model("qwen3").tokenizer
    drafts = [message.ids for message in learners[0]._messages(examples)]
    assert [example.target for example in examples] == drafts
    assert any(tokenizer.encode(tokenizer.decode(ids)).ids != ids for ids in drafts)
