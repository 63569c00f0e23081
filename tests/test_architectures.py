"""Every family in either role against the plain oracle, and what is refused."""

import json
import shutil

import pytest
import torch
import transformers

from kvmeld.methods.turn import Control
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import download_model, open_model
from kvmeld_kernels.probe import UnsupportedModelError, hook_model
from support import (
    GREEDY,
    ROOT,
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

FAMILIES = ["llama", "qwen2", "qwen3", "gemma3"]
CHAT = [
    *user("  Where does the river go? It is longer than any window. "),
    {"role": "assistant", "content": "To the sea.\n"},
    *user("Why is that so, in 12 words?"),
]


@pytest.mark.any_engine
@pytest.mark.parametrize("receiver", FAMILIES)
@pytest.mark.parametrize("sharer", FAMILIES)
def test_either_role(engine, engine_name, tmp_path, sharer, receiver):
    pair = model(sharer), model(receiver)
    entries = [
        random_entry(tmp_path / "bridge", "draft_kv", *pair),
        random_entry(tmp_path / "fuser", "c2c", *pair, alignment="longest"),
    ]
    if engine_name == "vllm" and "gemma3" in (sharer, receiver):  # see `require_exact_gaps`
        entries[1:] = [random_entry(tmp_path / "same", "c2c", *pair)] if sharer == receiver else []
    service = make_service(entries, engine)
    bodies = [GREEDY | {"model": entry["name"], "messages": CHAT} for entry in entries]
    bodies += [bodies[0] | {"method": method} for method in ("sharer_only", "receiver_only")]
    replies = ask_all(service, bodies)
    for body, reply in zip(bodies, replies, strict=True):
        expected = plain_answer(service, body)
        assert_close(reply.first, expected.first)
        assert (reply.tokens, reply.done.draft_ids) == (expected.tokens, expected.draft)
    for helped in replies[:-2]:
        assert (helped.first - replies[-1].first).abs().max() > 1e-2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("receiver", ["qwen3", "gemma3"])
def test_neutral_adapters_change_nothing(tmp_path, receiver, dtype):
    sharer, alignment = model("gemma3"), "first" if receiver == "qwen3" else "none"
    entries = [
        random_entry(tmp_path / "bridge", "draft_kv", sharer, model(receiver), gate=0),
        random_entry(
            tmp_path / "fuser", "c2c", sharer, model(receiver), gate=0, alignment=alignment
        ),
    ]
    compiled = receiver == "gemma3" and dtype == torch.float32  # which another test compiles too
    service = make_service(entries, None, dtype, compile=compiled)
    body = GREEDY | {"model": "bridge", "messages": CHAT}
    (alone,) = ask_all(service, [body | {"method": "receiver_only"}])
    for name in ("bridge", "fuser"):
        # In its own scope: a cached prefix would round differently.
        reply = run(ask(service, body | {"model": name}, Control(scope=name)))
        assert torch.equal(reply.first, alone.first)
        assert reply.tokens == alone.tokens
        assert (len(reply.done.draft_ids) > 0) == (name == "bridge")


SIZES = {
    "vocab_size": 640,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tiny(kind, **settings):
    torch.manual_seed(0)
    if kind == "gemma3":
        config = transformers.Gemma3Config(text_config=SIZES | settings, vision_config=VISION)
    else:
        config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def saved(folder, network):
    shutil.copytree(ROOT / "models/qwen3", folder, ignore=shutil.ignore_patterns("model.*"))
    network.save_pretrained(folder)
    return open_model(download_model(str(folder)))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {"sliding_window": 9}),
        ("granite", {"logits_scaling": 2.0, "residual_multiplier": 0.5}),
        ("gemma3", {"sliding_window": 9, "final_logit_softcapping": 5.0}),  # with a vision tower
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
    ],
)
def test_other_decoders_need_no_code(tmp_path, kind, settings):
    lm = saved(tmp_path / "model", tiny(kind, **settings))
    service = make_service([random_entry(tmp_path / "bridge", "draft_kv", lm, lm)])
    body = GREEDY | {"model": "bridge", "messages": CHAT}
    (reply,), expected = ask_all(service, [body]), plain_answer(service, body)
    assert_close(reply.first, expected.first)
    assert (reply.tokens, reply.done.draft_ids) == (expected.tokens, expected.draft)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("gemma2", {}, "softcap"),
        ("gpt2", {}, "attention interface"),
        ("cohere", {}, "standard RoPE"),
        ("smollm3", {}, "layer 3 does not use standard RoPE"),
        ("phi", {}, "does not span each head"),
        ("lfm2", {"full_attn_idxs": [1]}, "layers of type conv"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "change with the sequence's length",
        ),
    ],
)
def test_inexact_architectures_are_refused(kind, settings, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        hook_model(tiny(kind, **settings))


def test_refusal_happens_at_start_up(tmp_path):
    lm = saved(tmp_path / "model", tiny("gemma2"))
    with pytest.raises(InputError, match=r"Gemma2ForCausalLM\) cannot be served exactly"):
        make_service([random_entry(tmp_path / "bridge", "draft_kv", lm, model("qwen3"))])


def test_a_models_size_is_found_with_its_own_code_if_that_is_trusted(tmp_path):
    shutil.copytree(ROOT / "models/llama", folder := tmp_path / "m", copy_function=shutil.copyfile)
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig): model_type = 'own'\n"
        "class Model(LlamaForCausalLM): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    own = open_model(download_model(str(folder), trust_code=True))
    assert own.weight_bytes(torch.int8) == model("llama").weight_bytes(torch.int8)
