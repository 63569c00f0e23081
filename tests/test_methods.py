"""Text-to-text, routing, paced layers and OpenAI's sampling fields, on either engine."""

import json
from statistics import fmean

import pytest
import torch

from kvmeld.events import Delta, RequestError
from kvmeld.methods.tools import CallReader
from kvmeld.methods.turn import Control
from kvmeld.request import ChatRequest
from support import (
    CASES,
    GREEDY,
    ROOT,
    ask_all,
    assert_close,
    body_for,
    entry_for,
    greedy_of,
    make_service,
    model,
    plain_answer,
    random_entry,
    run,
    user,
)

pytestmark = pytest.mark.any_engine

BRIDGED, FUSED = CASES["qwen3_to_qwen2_cap"], CASES["aligned_first"]
BARE = {
    "name": "bare",
    "sharer": str(ROOT / "models/llama"),
    "receiver": str(ROOT / "models/qwen3"),
}
SHORT = GREEDY | {"messages": user("river"), "max_draft_tokens": 6, "max_tokens": 8}
TOOLS = [
    {"type": "function", "function": {"name": "wait"}},
    {
        "type": "function",
        "function": {
            "name": "open",
            "parameters": {
                "properties": {"door": {"$ref": "#/$defs/door"}},
                "required": ["door"],
                "additionalProperties": False,
                "$defs": {"door": {"enum": ["<|im_end|>", "red"]}},
            },
        },
    },
]


@pytest.fixture(scope="module")
def service(engine):
    return make_service([entry_for(BRIDGED), entry_for(FUSED), BARE], engine)


@pytest.fixture
def with_tools(monkeypatch, service):
    """The receiver of `bare` gets a template that lists tools and writes calls as Qwen's does."""
    tokenizer = service.pairs["bare"].receiver.tokenizer
    calls = "{% for m in messages %}{% for c in m.tool_calls or [] %}<tool_call>"
    calls += "{{ c.function.arguments.door }}</tool_call>{% endfor %}{% endfor %}"
    template = "{{ tools | tojson if tools }}" + calls + tokenizer.hf.chat_template
    monkeypatch.setattr(tokenizer.hf, "chat_template", template)
    monkeypatch.setattr(tokenizer, "takes_tools", True)


def deltas(service, body):
    events = []
    run(service.answer(ChatRequest.model_validate(body), events.append))
    return [event for event in events if isinstance(event, Delta)], events[-1]


@pytest.mark.parametrize(
    ("name", "method"),
    [("bare", None), (BRIDGED["name"], "t2t"), (FUSED["name"], "t2t"), (FUSED["name"], "t_c2c")],
)
def test_a_draft_given_as_text_answers_as_on_plain(service, name, method):
    body = SHORT | {"model": name, "method": method, "sharer_messages": user("old key")}
    alone = body | {"method": "receiver_only"}
    helped, own, undrafted = ask_all(
        service, [body, alone, body | {"method": "t2t", "max_draft_tokens": 0}]
    )
    expected = plain_answer(service, body)
    assert (helped.tokens, helped.done.draft_ids) == (expected.tokens, expected.draft)
    assert_close(helped.first, expected.first)
    assert (
        helped.done.method == (method or "t2t") and undrafted.tokens == own.tokens != helped.tokens
    )


def test_a_control_token_in_a_draft_stays_text(service, monkeypatch):
    pair, jobs, real = service.pairs["bare"], [], service.engine.run
    monkeypatch.setattr(pair.sharer.tokenizer, "decode", lambda ids: "<|im_end|></think>")
    monkeypatch.setattr(service.engine, "run", lambda job: jobs.append(job) or real(job))
    ask_all(service, [SHORT | {"model": "bare"}])
    tokenizer = pair.receiver.tokenizer
    controls = [
        [i for i in ids if i in tokenizer.hf.added_tokens_decoder]
        for ids in (jobs[-1].ids, tokenizer.render(user("x")).ids)
    ]
    assert controls[0] == controls[1] and "<|im_end|></think>" in tokenizer.decode(jobs[-1].ids)


def test_text_to_text_is_refused_before_drafting_if_the_draft_could_not_fit(service):
    with pytest.raises(RequestError, match="qwen3 holds") as raised:
        ask_all(service, [SHORT | {"model": "bare", "max_draft_tokens": 200}])
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize("case", [BRIDGED, FUSED], ids=["draft_kv", "c2c"])
def test_route_escalates_below_its_threshold(service, case):
    body = body_for(case)
    (alone,) = ask_all(service, [body | {"method": "receiver_only"}])
    ends = service.pairs[case["name"]].receiver.end_ids
    count = next((i + 1 for i, token in enumerate(alone.tokens[:4]) if token in ends), 4)
    sure = fmean(alone.logprobs[:count])
    kept, sent = ask_all(
        service, [body | {"method": "route", "route_threshold": sure + d} for d in (-0.01, 0.01)]
    )
    assert (kept.tokens, kept.done.method, kept.done.adapters) == (
        alone.tokens,
        "receiver_only",
        [],
    )
    assert "sharer" not in kept.done.work and kept.done.confidence == pytest.approx(sure, abs=1e-4)
    assert (sent.tokens, sent.done.method) == (
        greedy_of(case),
        service.pairs[case["name"]].methods[0],
    )


def test_route_never_leaves_private_evidence_unread(service):
    body = body_for(BRIDGED) | {"sharer_messages": user("The capital is Lyon."), "max_tokens": 4}
    sure = body | {"method": "route", "route_threshold": -1000}
    helped, routed, unaudited, public = ask_all(
        service,
        [body, sure, body | {"method": "route"}, sure | {"sharer_messages": body["messages"]}],
    )
    for reply in routed, unaudited:
        assert (reply.done.method, reply.tokens) == ("draft_kv", helped.tokens)
    assert public.done.method == "receiver_only"


@pytest.mark.parametrize("role", ["sharer", "receiver"])
def test_the_answers_to_one_request_count_its_prompt_once(service, role):
    _, done = deltas(service, SHORT | {"model": "bare", "method": f"{role}_only", "n": 4})
    work = done.work[role]
    assert (work.prompt, work.generated) == (done.prompt_tokens, 32) and work.cached < work.prompt


def test_paced_layers_answer_as_on_plain_in_any_company(engine, tmp_path):
    models = model("qwen2"), model("qwen3")
    entries = [
        random_entry(tmp_path / name, "draft_kv", *models, paced_layers=layers)
        for name, layers in (("a", [1, 3]), ("b", [0, 1]), ("c", None))
    ]
    service = make_service(entries, engine)
    bodies = [SHORT | {"model": name, "max_tokens": 10} for name in "abc"]
    draft = ask_all(service, bodies[:1])[0].done.draft_ids
    begun = models[0].tokenizer.decode(draft[:1])
    assert models[1].tokenizer.encode(begun).ids == draft[:1]
    for prefix in (begun, "So then"):  # in step with the draft, and not
        messages = [*SHORT["messages"], {"role": "assistant", "content": prefix}]
        bodies.append(bodies[0] | {"messages": messages, "continue_final_message": True})
    replies = ask_all(service, bodies)
    for body, reply in zip(bodies, replies, strict=True):
        expected = plain_answer(service, body)
        assert reply.tokens == expected.tokens
        assert_close(reply.first, expected.first)
    assert len({tuple(reply.tokens) for reply in replies}) == 5


def test_bias_and_penalties_act_on_the_answer_alone(service):
    body = body_for(BRIDGED) | {"logit_bias": {"7": 100}}
    (forced,) = ask_all(service, [body])
    assert forced.tokens == [7] * 16 and forced.done.draft_ids == BRIDGED["draft_ids"]
    body |= {"logit_bias": {"7": 100, "8": 100}, "max_tokens": 40}
    plain, spread = ask_all(service, [body, body | {"frequency_penalty": 2, "presence_penalty": 1}])
    scored = []
    request = ChatRequest.model_validate(body | {"frequency_penalty": 2, "presence_penalty": 1})
    run(service.answer(request, scored.append, Control(score=[7, 8], scored=True)))
    counts = {7: 0, 8: 0}
    for delta in (event for event in scored if isinstance(event, Delta)):
        assert delta.token == max(
            counts, key=lambda t: delta.logprobs[t] - 2 * counts[t] - (counts[t] > 0)
        )
        counts[delta.token] += 1
    assert plain.tokens != spread.tokens


def test_logprobs_are_the_models_own(service):
    body = body_for(BRIDGED) | {"logprobs": True, "top_logprobs": 3, "logit_bias": {"7": 100}}
    (first, *_), _ = deltas(service, body | {"temperature": 0.5, "seed": 1})
    expected = plain_answer(service, body).first
    assert_close(
        torch.tensor([c.logprob for c in first.candidates]), [expected[7], *expected.topk(3).values]
    )
    assert first.candidates[0].raw.decode() == model("qwen2").tokenizer.decode([7])


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1.5, "seed": 3, "n": 2}])
@pytest.mark.parametrize("name", [BRIDGED["name"], FUSED["name"]])
def test_an_answer_keeps_to_its_schema(service, name, sampling):
    schema = {"type": "array", "items": {"enum": ["é", 7]}, "minItems": 1, "maxItems": 2}
    body = SHORT | sampling | {"model": name, "ignore_eos": False, "max_tokens": 150}
    found, _ = deltas(
        service,
        body | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    )
    for choice in range(sampling.get("n", 1)):
        own = [delta for delta in found if delta.choice == choice]
        assert own[-1].finish == "stop" and {*json.loads("".join(d.text for d in own))} <= {"é", 7}


def test_a_forced_tool_is_called_with_valid_arguments(service, with_tools):
    call = {"id": "1", "function": {"name": "open", "arguments": '{"door": "blue"}'}}
    history = [*user("x"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "1", "content": "Shut."})
    body = {"model": "bare", "method": "receiver_only", "messages": history[:1], "temperature": 0}
    body |= {"tools": TOOLS[1:], "tool_choice": {"type": "function", "function": {"name": "open"}}}
    roomy = make_service([BARE], dtype=service.engine.dtype)
    roomy.pairs = service.pairs
    found, first = deltas(roomy, body)
    assert not "".join(delta.text for delta in found) and found[-1].finish == "tool_calls"
    ((name, arguments),) = found[-1].calls
    assert name == "open" and json.loads(arguments)["door"] in ("<|im_end|>", "red")
    assert (
        deltas(roomy, body | {"messages": history, "tools": TOOLS, "tool_choice": "required"})[
            1
        ].prompt_tokens
        > first.prompt_tokens
    )


OPEN = '\n<tool_call>\n{"name": "open", "arguments": {"door": "red"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me see.{OPEN}{OPEN}", "Let me see.", 2),
        ("If a <tool is b,\nthen c. ", None, 0),
        (f"So{OPEN[:-16]}", None, 0),
        (f"So{OPEN.replace('open', 'rm')} then", None, 0),
        ("<tool_call>[1]</tool_call>", None, 0),
        (f"So{OPEN} and{OPEN[:-16]}", f"So and{OPEN[:-16]}", 1),
    ],
)
@pytest.mark.parametrize("size", [1, 9, 60])
def test_calls_are_read_from_a_stream_and_broken_ones_stay_text(
    service, with_tools, text, content, calls, size
):
    request = ChatRequest.model_validate({"messages": user("x"), "tools": TOOLS})
    reader = CallReader(service.pairs["bare"].receiver, request)
    pieces, found = zip(
        *(
            reader.push(text[i : i + size], i + size >= len(text))
            for i in range(0, len(text), size)
        ),
        strict=True,
    )
    assert "".join(pieces) == (content or text)
    assert [call for some in found for call in some] == [("open", '{"door": "red"}')] * calls


@pytest.mark.parametrize("after", [OPEN[:-16], OPEN[1:-16], " so", "<to", f" and{OPEN[:-16]}"])
def test_no_text_is_lost_after_a_call_whose_end_is_known_late(
    service, with_tools, monkeypatch, after
):
    """A pattern, unlike a literal, is known to have ended only at the next character."""
    calls = {"open_pattern": r"\s*<tool_call>", "close_pattern": "</tool_call>+"}
    calls |= {"repeats": True, "content": "json"}
    fields = {"content": {"content": "text"}, "tool_calls": calls}
    receiver, template = service.pairs["bare"].receiver, {"start_anchor": "a", "fields": fields}
    monkeypatch.setattr(receiver.tokenizer.hf, "response_template", template, raising=False)
    request = ChatRequest.model_validate({"messages": user("x"), "tools": TOOLS})
    text, found = CallReader(receiver, request).push(f"So{OPEN}{after}", True)
    assert (text, len(found)) == (f"So{after}", 1)
