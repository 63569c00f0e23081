"""Training on the conformance models, across tokenizers."""

import gzip
import json
import random
import re

import pytest
import torch
import yaml
from typer.testing import CliRunner

from kvmeld.cli.main import app
from kvmeld.engines.embedded.engine import EmbeddedEngine
from kvmeld.methods.drafts import BatchedSharer
from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.config import BridgeConfig
from kvmeld_adapters.data.rows import read_rows
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.training import loop, warm_start
from kvmeld_adapters.training.examples import Example
from kvmeld_adapters.training.recipe import WarmStart
from kvmeld_adapters.training.sharer import Ask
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
    start_embedded,
    user,
)

WORDS = ["river", "sea", "planet", "water", "key", "old", "bank"]


def sharer_on_engine(lm):
    return BatchedSharer(start_embedded({lm: []}), lm)


@pytest.mark.parametrize("name", ["qwen2_to_qwen3_private_eos", "llama_to_qwen2_eos"])
def test_training_computes_the_served_function(name):
    case = CASES[name]
    sharer, receiver = (
        model(case[role].removeprefix("models/")) for role in ("sharer", "receiver")
    )
    bridge = load_adapter(str(ROOT / case["bridge"])).to(DEVICE, torch.float32)
    asks = [Ask(case["sharer_prompt_ids"], forced) for forced in (None, case["draft_ids"], [5, 6])]
    drafted, forced, other = sharer_on_engine(sharer)(asks, bridge.sharer_layers, 24)
    assert drafted.ids == case["draft_ids"]
    assert_close(forced.kv, drafted.kv)
    ids, memories = case["receiver_ids"], [bridge(other.kv), bridge(drafted.kv)]
    decoder, longer = receiver.load_hooked(DEVICE, torch.float32), [1] * 99
    logits = dense.forward(
        decoder, [longer, ids], [98 + len(ids)], bridge.receiver_layers, memories
    )
    assert_close(logits[0], case["logits"])


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_the_warm_start_recovers_the_receivers_own_kv(name):
    lm, layers, rng = model(name), [1, 3], random.Random(0)
    asks = [Ask([7, 8], rng.choices(range(500), k=30)) for _ in range(12)]
    same = [(i, i) for i in range(30)]
    messages = sharer_on_engine(lm)(asks, layers, 30)
    held_out, *examples = (Example([], ids, kv, [7, 8], same) for ids, kv in messages)
    bridge = Bridge(BridgeConfig(sharer=lm.spec, receiver=lm.spec, layer_map={1: 1, 3: 3})).to(
        DEVICE
    )
    decoder, scale = lm.load_hooked(DEVICE, torch.float32), warm_start.feature_scale(examples)
    warm_start.fit(bridge, decoder, examples, scale, WarmStart(ridge=1e-7, gate_logit=20))
    for layer, (keys, values), own in zip(
        layers, bridge(held_out.kv / scale), held_out.kv, strict=True
    ):
        assert_close(torch.stack([decoder.norm_keys(layer, keys), values]).detach(), own, 0.02)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(EmbeddedEngine, "_compile", lambda self, model: None)
    rng = random.Random(0)

    def sentence():
        return " ".join(rng.choices(WORDS, k=5))

    rows = [
        {"messages": [*user(sentence()), {"role": "assistant", "content": sentence()}]}
        for _ in range(60)
    ]
    rows += [{"question": sentence(), "answers": ["sea"], "evidence": [{"text": sentence()}]}] * 5
    rows += [{"question": "river " * 3000, "answers": ["too long"]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"examples": 40, "batch_size": 4, "learning_rate": 0.01}
    recipe = {
        "max_draft_tokens": 12,
        "layers": 2,
        "stages": [
            common | {"objective": "reconstruction", "updates": 30},
            common | {"objective": "answer_alignment", "updates": 15, "replay_every": 5},
        ],
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    def run(out, *flags, recipe="recipe.yaml"):
        arguments = ["train", tmp_path / recipe, "--data", tmp_path / "rows.jsonl", *flags]
        arguments += ["--sharer", ROOT / "models/llama", "--receiver", ROOT / "models/qwen3"]
        arguments += ["--dtype=float32", "--out", tmp_path / out]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return run


def test_a_trained_bridge_learns_and_serves(train, tmp_path):
    assert "passed over 1 " in train("bridge").stderr
    card = (tmp_path / "bridge/README.md").read_text()
    matched, _, alone = map(
        float, re.search(r"\| reconstruction \| 4 \| (.*) \|", card)[1].split("|")
    )
    assert matched < alone - 1
    service = make_service([{"name": "new", "adapters": [{"path": str(tmp_path / "bridge")}]}])
    body = GREEDY | {"model": "new", "messages": user("river sea")}
    helped, alone = ask_all(service, [body, body | {"method": "receiver_only"}])
    assert len(helped.done.draft_ids) == 12 and helped.tokens != alone.tokens
    assert not (tmp_path / "bridge.work").exists()
    with pytest.raises(InputError, match="already exists"):
        train("bridge")


def test_training_further_starts_from_the_given_bridge(train, tmp_path, monkeypatch):
    train("first")
    stage = {"objective": "reconstruction", "examples": 20, "updates": 1, "scramble": 1.0}
    stage |= {"in_context": True, "learning_rate": 1e-9, "gate_learning_rate": 1e-9}
    (tmp_path / "more.yaml").write_text(yaml.safe_dump({"stages": [stage]}))
    seen = []
    monkeypatch.setattr(
        loop.Learner, "train", lambda self, _, examples, *rest: seen.extend(*examples)
    )
    train("second", "--start-from", tmp_path / "first", recipe="more.yaml")
    first, second = (load_adapter(str(tmp_path / name)) for name in ("first", "second"))
    assert first.config.layer_map == second.config.layer_map
    assert_close(second.weight, first.weight, 1e-5)
    answers = {row.answer for row in read_rows(tmp_path / "rows.jsonl")}
    said = [model("qwen3").tokenizer.decode(example.target) for example in seen]
    assert sum(text in answers for text in said) < len(said) / 4
    assert set(" ".join(said).split()) <= {*WORDS, "too", "long"}
    assert all(example.prompt == example.context for example in seen)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU's gradients are not reproducible")
def test_an_interrupted_run_resumes_to_the_same_weights(train, tmp_path, monkeypatch):
    train("straight")
    loss, calls = loop.Learner.loss, iter(range(33))

    def failing(self, *arguments):
        if next(calls, None) is None:
            raise MemoryError
        return loss(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(loop.Learner, "loss", failing)
        train("resumed")
    with pytest.raises(InputError, match=r"other settings \(.*seed"):
        train("resumed", "--seed=1")
    monkeypatch.delattr(BatchedSharer, "__call__")  # its messages are on disk
    train("resumed")
    straight, resumed = (
        tmp_path / f"{name}/adapter_model.safetensors" for name in ("straight", "resumed")
    )
    assert straight.read_bytes() == resumed.read_bytes()


def test_evidence_goes_to_the_sharer_alone(tmp_path):
    row = {"question": "Where?", "answers": ["Here"], "evidence": [{"text": "It is here."}]}
    (path := tmp_path / "rows.jsonl.gz").write_bytes(
        gzip.compress(f"\ufeff{json.dumps(row)}\r\n\r\n".encode())
    )
    assert list(read_rows(path)) == [(user("Where?"), user("It is here.\n\nWhere?"), "Here")]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'\n{"messages": ', "line 2: Invalid JSON"),
        (b'{"text": "x"}', "line 1: a row needs messages"),
        (json.dumps({"messages": user("a") * 2}).encode(), "must end with the assistant"),
        (b"\xff\xfe", "UTF-8"),
    ],
)
def test_a_bad_row_is_named(tmp_path, content, reason):
    (path := tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        list(read_rows(path))
