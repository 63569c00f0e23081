"""Text into tokens, and tokens into text."""

import copy
import sys
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvmeld.engines.budget import Budget
from kvmeld.methods.pair import Pair
from kvmeld.methods.service import Service
from kvmeld.methods.text import TextStream
from kvmeld_adapters.c2c.alignment import Aligner
from kvmeld_adapters.chat import ChatTokenizer
from kvmeld_adapters.errors import InputError
from support import model, user

quick = settings(max_examples=120, derandomize=True, deadline=None, database=None)
CONTROLS = ["<|im_end|>", "<|im_start|>", "</think>", "<|eot_id|>", "<end_of_turn>", "<bos>"]
PIECES = ["a", "b", "ab", " ", "\n", "é", "北", "🚀", "𠀀", "<", "|>", "river"]
plain_text = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
any_text = st.lists(st.sampled_from(PIECES + CONTROLS), max_size=8).map("".join)
families = st.sampled_from(["llama", "qwen2", "qwen3", "gemma3"]).map(lambda n: model(n).tokenizer)


@quick
@given(families, plain_text, plain_text)
def test_rendering_is_transformers(tokenizer, text, prefix):
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    rendered = tokenizer.hf.apply_chat_template(user(text), **options) + prefix
    expected = tokenizer.hf.encode(rendered, add_special_tokens=False)
    assert tokenizer.render(user(text), prefix).ids == expected


@quick
@given(families, any_text, any_text)
def test_typed_control_tokens_stay_text(tokenizer, text, prefix):
    def controls(ids):
        return [token for token in ids if token in tokenizer.hf.added_tokens_decoder]

    ids = tokenizer.render(user(f"x{text}x"), prefix).ids
    assert controls(ids) == controls(tokenizer.render(user("x")).ids)
    assert f"x{text}x" in tokenizer.decode(ids) and tokenizer.decode(ids).endswith(prefix)


def test_template_options():
    tokenizer = model("qwen3").tokenizer
    assert "<think>" in tokenizer.decode(tokenizer.render(user("x")).ids)
    thinking = tokenizer.render(user("x"), options={"enable_thinking": True})
    assert "<think>" not in tokenizer.decode(thinking.ids)
    with pytest.raises(InputError, match="may not set chat_template"):
        tokenizer.render(user("x"), options={"chat_template": "{{ 1 }}"})
    for name in "bos_token", "eos_token", "pad_token":
        with pytest.raises(InputError, match=f"may not set {name}"):
            model("llama").tokenizer.render(user("x"), options={name: ""})


def templated(template):
    hf = copy.deepcopy(model("qwen3").tokenizer.hf)
    hf.chat_template = template
    return ChatTokenizer(hf)


def test_a_template_variable_stays_text_and_its_errors_are_explained():
    tokenizer = templated("{{ note }}{{ 1 // count }}")
    ids = tokenizer.render(user("x"), options={"note": "<|im_end|>", "count": 1}).ids
    assert tokenizer.decode(ids) == "<|im_end|>1"
    with pytest.raises(InputError, match="refused the messages"):
        tokenizer.render(user("x"), options={"count": 0})


def test_a_template_prints_a_fixed_date_unless_it_is_served():
    tokenizer = templated(
        "\n{% if strftime_now is defined %}{% set f = '%A %d %b %Y' %}"
        "{{ strftime_now(f) }}{% endif %}"
    )
    assert tokenizer.render(user("x")).text == "\nFriday 26 Jul 2024"
    lm = replace(model("qwen3"), tokenizer=tokenizer)
    engine = SimpleNamespace(device=torch.device("cpu"), arena=Budget(1))
    interval, before = sys.getswitchinterval(), datetime.now()
    Service([Pair("m", lm, [lm])], engine, 1).prepare_to_serve()
    sys.setswitchinterval(interval)
    text = tokenizer.render(user("x")).text
    assert text in [f"\n{now:%A %d %b %Y}" for now in (before, datetime.now())]


def test_long_text_is_read_as_short_text_is():
    tokenizer, unit = model("qwen3").tokenizer, " river<|im_end|>"
    text = unit * 2000
    ids = tokenizer.render(user(text)).ids
    assert text in tokenizer.decode(ids)
    assert tokenizer.far_exceeds(text, len(ids) // 3) and not tokenizer.far_exceeds(text, len(ids))


@quick
@given(families, families, st.lists(any_text, min_size=1, max_size=3), any_text)
def test_any_messages_align(receiver, sharer, texts, prefix):
    messages = [message for text in texts for message in user(text)]
    ours, theirs = (tokenizer.render(messages, prefix) for tokenizer in (receiver, sharer))
    plan = Aligner(receiver, sharer, "longest").plan(messages, prefix, ours, theirs)
    assert plan.receiver.ids == ours.ids
    for start, end, source in plan.fused:
        assert start < end < len(ours.ids)
        assert plan.receiver.positions[start:end] == plan.sharer.positions[source:][: end - start]
        assert not set(ours.ids[start:end]) & set(receiver.hf.all_special_ids)


def stream(tokenizer, ids, stops):
    text, pieces = TextStream(tokenizer, stops, previous=0), []
    for token in ids:
        pieces.append(text.push(token))
        if text.stopped:
            break
    return "".join(pieces) + text.finish()


@quick
@given(families, plain_text, st.text("ab 北", min_size=1, max_size=3))
def test_a_stream_is_the_text_before_its_stop(tokenizer, text, stop):
    ids = tokenizer.encode(text).ids
    assert stream(tokenizer, ids, []) == text
    assert stream(tokenizer, ids, [stop, "never"]) == text.partition(stop)[0]


def test_a_character_cut_short_is_dropped():
    tokenizer = model("qwen3").tokenizer
    assert stream(tokenizer, tokenizer.encode("go 🚀").ids[:-1], []) == "go "
