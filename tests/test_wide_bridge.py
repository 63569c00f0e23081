"""The wide bridge: its function, how both engines serve it, and how it is trained."""

import pytest
import torch
from pydantic import ValidationError

from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.config import BridgeConfig, ModelSpec
from kvmeld_adapters.data.holders import contains_answer, sentences, split_sentences
from kvmeld_adapters.data.row import Paragraph, Row
from kvmeld_adapters.draft_kv.wide import WideBridge
from kvmeld_adapters.messages import Ask
from kvmeld_adapters.training.bridge.targets import Setup
from kvmeld_adapters.training.learner import Example
from support import (
    GREEDY,
    WIDE,
    ask_all,
    assert_close,
    make_service,
    model,
    plain_answer,
    random_entry,
    user,
    write_rows,
)
from trainer import BRIDGE, make_rows

ONE_NUMBER = ModelSpec(kv_heads=1, kv_width=1)
FIRST = BRIDGE["stages"]["first"]
WIDE_RECIPE = {
    "bridge": {"wide": {"sharer_layers": 2, "token_rank": 24, "context_rank": 8}}
    | {"max_draft_tokens": 8},
    "stages": {
        "first": FIRST | {"updates": 8, "learning_rate": 0.003},
        "second": {"objective": "collaboration", "rows": 40, "held_out": 4, "updates": 3},
    },
}


def test_keys_read_the_previous_token_and_the_null_entry_has_no_value():
    shape = {"sharer_layers": [0, 1], "receiver_layers": [0], "token_rank": 1, "context_rank": 1}
    bridge = WideBridge(BridgeConfig(sharer=ONE_NUMBER, receiver=ONE_NUMBER, wide=shape))
    weights = {
        "token_encoder": [[0, 1]],  # the first layer's value
        "context_encoders": [[[1, 0]]],  # the second layer's key
        "start_code": [7, 0],
        "key_map": [[0, 1, 100, 0]],  # its own context, and the previous token
        "value_map": [[1, 0]],
        "null_key": [5],
        "gate_logit": [[20]],
        "output_scale": [[1], [2]],
    }
    bridge.load_state_dict({k: torch.tensor(v).float() for k, v in weights.items()}, strict=False)
    kv = torch.tensor([[[9, 9, 9], [1, 2, 3]], [[10, 20, 30], [9, 9, 9]]]).float()[..., None, None]
    assert bridge(kv)[0].flatten(1).tolist() == [[5, 710, 120, 230], [0, 2, 4, 6]]
    first, second = bridge.project(kv, [2, 1])
    assert first[0].flatten(1).tolist() == [[5, 710, 120], [0, 2, 4]]
    assert second[0].flatten(1).tolist() == [[5, 730], [0, 6]]


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({}, "either a layer_map or a wide shape"),
        ({"layer_map": {0: 0}, "wide": WIDE}, "not both"),
        ({"wide": WIDE, "paced_layers": [1]}, "paced_layers"),
        ({"wide": WIDE | {"receiver_layers": [2, 1]}}, "ascending"),
    ],
)
def test_a_config_has_exactly_one_form(form, reason):
    with pytest.raises(ValidationError, match=reason):
        BridgeConfig(sharer=ONE_NUMBER, receiver=ONE_NUMBER, **form)


@pytest.mark.any_engine
def test_it_answers_as_on_plain_in_any_company(engine, tmp_path):
    entries = [
        random_entry(tmp_path / name, "draft_kv", model(sharer), model("qwen3"), **settings)
        for name, sharer, settings in (
            ("same", "qwen2", {"wide": WIDE}),
            ("other", "llama", {"wide": WIDE | {"prompt_readers": 5}}),
            ("paced", "qwen2", {"paced_layers": [1]}),
        )
    ]
    service, asked = make_service(entries, engine), user("river sea " * 14)
    bodies = [GREEDY | {"model": e["name"], "messages": asked, "max_tokens": 6} for e in entries]
    prefixed = [*asked, {"role": "assistant", "content": "So then"}]
    bodies.append(bodies[0] | {"messages": prefixed, "continue_final_message": True})
    bodies.append(bodies[0] | {"sharer_messages": user("old key")})
    bodies.append(bodies[0] | {"method": "receiver_only"})
    for _ in ("cold", "with the prompt cached"):
        replies = ask_all(service, bodies)
        for body, reply in zip(bodies, replies, strict=True):
            expected = plain_answer(service, body)
            assert reply.tokens == expected.tokens
            assert_close(reply.first, expected.first)
    assert len({tuple(reply.first.round(decimals=2).tolist()) for reply in replies}) == len(bodies)


def test_the_prompt_is_cached_up_to_the_first_token_that_reads_the_message(tmp_path):
    entry = random_entry(tmp_path / "m", "draft_kv", model("qwen2"), model("qwen3"), wide=WIDE)
    service = make_service([entry], page_size=1)
    body = GREEDY | {"model": "m", "messages": user("river sea " * 9)}
    (first,) = ask_all(service, [body])
    turns = [*body["messages"], {"role": "assistant", "content": first.text}]
    again, alone = ask_all(
        service,
        [
            body,
            body | {"messages": turns, "continue_final_message": True, "method": "receiver_only"},
        ],
    )
    assert again.tokens == first.tokens
    unread = first.done.prompt_tokens - WIDE["prompt_readers"]
    assert again.done.work["receiver"].cached == alone.done.work["receiver"].cached == unread


@pytest.mark.parametrize("sharer", ["qwen2", "llama"])
def test_it_learns_and_serves_what_was_trained(train, learners, sharer):
    train("new", WIDE_RECIPE, sharers=[sharer])
    matched, _, alone = train.losses("new", "first")
    assert matched < alone - 0.3
    service = make_service([train.entry("new")])
    pair, asked = service.pairs["new"], user("river sea")
    body = GREEDY | {"model": "new", "continue_final_message": True}
    body["messages"] = [*asked, {"role": "assistant", "content": "So"}]
    helped, unhelped = ask_all(service, [body, body | {"method": "receiver_only"}])
    assert helped.tokens != unhelped.tokens

    receiver = pair.receiver.tokenizer
    ask = Ask(tuple(pair.sharer.tokenizer.render(asked).ids), None, 8)
    setup = Setup(prefix_tokens=len(receiver.encode("So").ids))
    example = Example(receiver.render(asked, "So").ids, helped.tokens, setup, ask)
    assert_close(learners[0].losses([example]).detach(), [-sum(helped.logprobs)], 1e-3)
    own = example._replace(target=unhelped.tokens)
    assert_close(learners[0].losses_alone([own]), [-sum(unhelped.logprobs)], 1e-3)

    guarded = example._replace(target=helped.tokens[:1], setup=setup._replace(guarded_from=0))
    divergence = (unhelped.first.exp() * (unhelped.first - helped.first)).sum()
    assert_close(learners[0].losses([guarded]).detach(), divergence[None], 1e-3)


def test_the_warm_start_recovers_the_receivers_own_kv_at_the_layers_that_it_is_sent(
    train, learners
):
    wide = {"sharer_layers": 4, "receiver_share": 1, "token_rank": 128, "context_rank": 128}
    recipe = {"bridge": {"wide": wide, "warm_start": {"ridge": 1e-4, "gate_logit": 20}}}
    stage = FIRST | {"updates": 0, "rows": 60, "scramble": 0.5, "in_context": 1}
    train("new", recipe | {"stages": {"first": stage}}, sharers=["qwen2"], receivers=["qwen2"])
    examples = learners[0].pools["first"].taught
    kv = next(m.kv for m in learners[0]._messages(examples))
    entries = load_adapter(str(train.folder / "new")).to(kv.device)(kv)[:, :, 1:]
    assert (entries - kv).norm() < 0.25 * kv.norm()


def test_training_further_keeps_the_wide_form_whatever_the_recipes(train):
    train("first", WIDE_RECIPE)
    stage = FIRST | {"updates": 1, "learning_rate": 1e-12, "gate_learning_rate": 1e-12}
    train("second", {"stages": {"more": stage}}, "--start-from", train.folder / "first")
    first, second = (load_adapter(str(train.folder / name)) for name in ("first", "second"))
    torch.testing.assert_close(second.state_dict(), first.state_dict())


def test_ordinary_rows_give_every_situation(train, learners):
    facts = [
        {"question": f"Which is {n}?", "answer": "yes" if n % 2 else f"zq{n}"}
        | {"context": f"It is zq{n}. That is an old bank."}
        for n in range(60)
    ]
    train.data = write_rows(train.folder / "rows.jsonl", make_rows()[:100] + facts)
    train("new", WIDE_RECIPE, stages__second__rows=150, stages__second__updates=0)
    decode, seen = model("qwen3").tokenizer.decode, set()
    for example in learners[0].pools["second"].taught:
        ours, theirs = (
            decode(example.prompt),
            model("llama").tokenizer.decode(example.message.prompt),
        )
        setup = example.setup
        if "Which is" in ours:
            question = ours[ours.index("Which is") :].partition("?")[0]
            if f"{question}?" not in theirs:
                seen.add("unrelated, guarded" if setup.guarded_from == 0 else "unrelated")
            else:
                seen.add(("It is zq" in theirs, "It is zq" in ours))
                seen.add("unseen instruction" * ("JSON" in ours and "JSON" not in theirs))
            seen.add("JSON" * ours.endswith('"'))
        seen.add("prefix" * bool(setup.prefix_tokens))
        seen.add("cut off" * bool(setup.cut and setup.guarded_from))
    holders = {(sharer, receiver) for sharer in (False, True) for receiver in (False, True)}
    others = {"unrelated", "unrelated, guarded", "unseen instruction", "JSON", "prefix", "cut off"}
    assert seen - {""} == holders | others


def test_the_split_test_takes_the_one_sentence_with_the_answer():
    text = "Dr. J. Ode was born in 1912. He left St. Louis in 1930! Nobody knows why."
    assert len(sentences(text)) == 3
    row = Row("evidence", "When did he leave?", ("1930",), evidence=(Paragraph(text),))
    holder, other = split_sentences(row, 0)
    assert holder.text == "He left St. Louis in 1930!" and "1930" not in other.text
    assert split_sentences(row._replace(answers=("in",)), 0) is None  # two sentences hold it
    assert split_sentences(row._replace(question="Was it 1930?"), 0) is None
    assert contains_answer("It was the RED sea.", ["The Red Sea"])
    assert not contains_answer("Room 19300", ["1930"])
