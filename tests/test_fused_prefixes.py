"""Reusing fused KV, and the fuser's cheaper form for serving."""

import pytest
import torch

from kvmeld.engines.budget import Budget
from kvmeld.methods import c2c
from kvmeld.methods.fused_prefixes import FusedPrefixes
from kvmeld.methods.turn import Control
from kvmeld_adapters.c2c import fuser as fusers
from kvmeld_adapters.checkpoints.load import load_adapter
from support import (
    GREEDY,
    ask,
    ask_all,
    assert_close,
    make_service,
    model,
    plain_answer,
    random_entry,
    run,
    user,
)

HISTORY = user("river sea old bank " * 8)
LATER = [*HISTORY, {"role": "assistant", "content": "So."}, *user("And?")]


@pytest.fixture
def fused(monkeypatch):
    """How many tokens each call fuses."""
    counts, fuse = [], c2c._fuse
    monkeypatch.setattr(c2c, "_fuse", lambda *a: counts.append(a[2].shape[2]) or fuse(*a))
    return counts


@pytest.mark.any_engine
def test_a_new_turn_fuses_only_what_is_new_and_answers_as_if_cold(engine, tmp_path, fused):
    pair = model("qwen2"), model("qwen3")
    entries = [random_entry(tmp_path / n, "c2c", *pair, depth=d) for n, d in (("a", 3), ("b", 2))]
    service, body = make_service(entries, engine), GREEDY | {"model": "a", "messages": LATER}

    def check(body, scope=""):
        reply, cold = run(ask(service, body, Control(scope=scope))), plain_answer(service, body)
        assert_close(reply.first, cold.first)
        assert reply.tokens == cold.tokens
        return fused[-1], reply.done

    first, _ = check(body | {"messages": HISTORY})
    new, done = check(body)
    whole = done.prompt_tokens - 1
    assert new == whole - first // 16 * 16 < whole / 2
    assert min(work.cached for work in done.work.values()) >= 32
    assert check(body | {"model": "b"})[0] == check(body, scope="another key")[0] == whole

    service._prefixes = FusedPrefixes(engine.arena)  # the engine now knows more than was fused
    ask_all(service, [body | {"messages": user("river sea old bank " * 2)}])
    assert whole - 48 <= check(body)[0] < whole


def test_fused_prefixes_make_way_and_lose_their_ends_first():
    ids, kv = list(range(64)), torch.randn(1, 2, 64, 1, 4)
    block = kv[:, :, :16].nbytes
    prefixes = FusedPrefixes(arena := Budget(12 * block))
    prefixes.keep("own", ids, kv)
    assert torch.equal(torch.cat(prefixes.find("own", ids), dim=2), kv[:, :, :48])
    assert len(prefixes.find("own", [*ids[:20], 0, *ids[21:]])) == 1
    arena.used = 10 * block
    prefixes.trim()
    assert len(prefixes.find("own", ids)) == 2 and prefixes.bytes == 2 * block
    (few := FusedPrefixes(arena, most_tokens=20)).keep("own", ids, kv)
    assert few.bytes == block


@pytest.mark.parametrize("form", ["project", "fuse", "gate"])
@pytest.mark.parametrize("depth", [2, 4])
def test_a_fuser_for_serving_is_the_same_function(tmp_path, monkeypatch, form, depth):
    monkeypatch.setattr(fusers, "_GROUP_WIDTH", 1)
    monkeypatch.setattr(fusers, "_LEAST_GROUP", 2)
    sharer, receiver = model("qwen2"), model("qwen3")
    random_entry(tmp_path / "small", "c2c", sharer, receiver, form=form, depth=depth)
    wide = load_adapter(str(tmp_path / "small")).config.model_copy(update={"hidden_dim": 160})
    served = (fuser := fusers.Fuser(wide).requires_grad_(False)).for_serving()
    sent = torch.randn(len(fuser.sharer_layers), 2, 9, *sharer.shape[1:])
    own = torch.randn(receiver.shape.layers, 2, 9, *receiver.shape[1:])
    assert_close(served(sent, own), expected := fuser(sent, own), 1e-5)
    sizes = [sum(weight.numel() for weight in each.parameters()) for each in (served, fuser)]
    assert served._groups and (sizes[0] < sizes[1] or (form, depth) == ("project", 2))
    rounded = fuser.bfloat16().for_serving()(sent.bfloat16(), own.bfloat16())
    assert (rounded - expected).norm() < 0.02 * expected.norm()
