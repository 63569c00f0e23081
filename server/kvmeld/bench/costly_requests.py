"""The costliest request that each of the server's limits allows, and some past a limit."""

from collections.abc import Iterator
from typing import NamedTuple

from kvmeld.api.json_size import MAX_DEPTH
from kvmeld.bench.workloads import Json
from kvmeld.settings import Settings
from kvmeld_adapters.chat import MOST_CHARACTERS_A_TOKEN

_SPARE = 200  # bytes, values or tokens for the rest of a request
_MAX_TOOLS, _MAX_STOPS, _MAX_STOP_LENGTH, _MAX_BIASES = 128, 64, 1024, 1024


class Case(NamedTuple):
    name: str
    body: Json
    refusal: str = ""  # words of the error that it must get, if it is to be refused


def costly_requests(settings: Settings, context: int) -> Iterator[Case]:
    """For models that hold `context` tokens, and read "river" after a space as one."""
    base = {"messages": [_user("river")], "max_tokens": 8, "max_draft_tokens": 8, "temperature": 0}
    for cases in _large_bodies(settings), _long_prompts(settings, context), _answers(settings):
        for case in cases:
            yield case._replace(body=base | case.body)


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _calling(*arguments: str) -> Json:
    calls = [{"id": "", "function": {"name": "", "arguments": each}} for each in arguments]
    return {"messages": [_user("river"), {"role": "assistant", "tool_calls": calls}]}


def _large_bodies(settings: Settings) -> Iterator[Case]:
    size, values = settings.max_body_size - 2 * _SPARE, settings.max_json_values - _SPARE
    text, too_long = "x" * size, "cannot fit"
    yield Case("a full body of text", {"messages": [_user(text)]}, too_long)
    yield Case("a full body of escapes", {"messages": [_user('\\"' * (size // 4))]}, too_long)
    yield Case("a full body of tool arguments", _calling(f'"{text}"'), too_long)
    tool_result = {"role": "tool", "content": "", "tool_call_id": text}
    yield Case("a full body of tool_call_id", {"messages": [tool_result]}, too_long)
    yield Case("a full body of a variable", {"chat_template_kwargs": {"x": text}}, too_long)
    yield Case("a full body of values", {"metadata": [[]] * (size // 4)}, "JSON values")
    yield Case("a full body of argument values", _calling("[]," * (size // 3)), "JSON values")
    empty = {"role": "assistant", "tool_calls": [{}] * (values // 2)}
    yield Case("the most invalid tool calls", {"messages": [empty]}, "Field required")
    yield Case("the most unknown fields", {f"x{i}": 0 for i in range(values)}, "at most")
    yield Case("the most template values", {"chat_template_kwargs": {"x": [[]] * (values // 2)}})
    yield Case("the deepest arguments", _calling("[" * MAX_DEPTH + "]" * MAX_DEPTH))


def _long_prompts(settings: Settings, context: int) -> Iterator[Case]:
    """`max_tokens` has most of these refused, but only after all of their preparation."""
    values, characters = settings.max_json_values - _SPARE, context * MOST_CHARACTERS_A_TOKEN
    late, refused = {"max_tokens": context}, "holds"
    messages = [_user("")] * settings.max_messages
    both = {"messages": messages, "sharer_messages": messages}
    yield Case("the most messages", late | both, refused)
    yield Case("the most tool calls", late | _calling(*[""] * (values // 6)), refused)
    fields: Json = {f"p{i}": {} for i in range(values // _MAX_TOOLS // 2 - 4)}
    functions = [{"name": f"f{i}", "parameters": {"properties": fields}} for i in range(_MAX_TOOLS)]
    tools = [{"type": "function", "function": function} for function in functions]
    yield Case("the most tools", late | {"tools": tools}, refused)
    for name, unit in ("emoji", "🚀"), ("control tokens", "<|end|>"):
        text = unit * ((characters - _SPARE) // len(unit))
        yield Case(f"the longest text of {name}", {"messages": [_user(text)]}, refused)
    story = [_user(" river" * (context - 2 * _SPARE))]
    yield Case("a prompt that fills the context", {"messages": story, "n": settings.max_n})
    turns = [_user("")] * min(settings.max_messages, context // 10)
    yield Case("messages that fill the context", {"messages": turns, "method": "t2t"})


def _answers(settings: Settings) -> Iterator[Case]:
    values, every = settings.max_json_values - _SPARE, {"n": settings.max_n, "max_tokens": 24}

    def following(schema: Json) -> Json:
        return every | {
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}
        }

    names = [f"p{i}" for i in range(values // 3)]
    required = {"properties": {name: {"type": "string"} for name in names}, "required": names}
    yield Case("the most required properties", following({"type": "object"} | required))
    patterns = [{"pattern": f"^[a-z ]*{i}[a-z ]*e[a-z ]{{12}}$"} for i in range(40)]
    yield Case("a schema with slow masks", following({"type": "string", "anyOf": patterns}))
    stops = [f"{i}{'x' * _MAX_STOP_LENGTH}"[:_MAX_STOP_LENGTH] for i in range(_MAX_STOPS)]
    biases = {str(token): 1 for token in range(_MAX_BIASES)}
    sampled = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 1, "seed": 0}
    yield Case("the most stops and biases", every | sampled | {"stop": stops, "logit_bias": biases})
    logprobs = {"logprobs": True, "top_logprobs": 20, "max_tokens": 512, "ignore_eos": True}
    yield Case("the most log-probabilities", every | logprobs)
    draft = {"max_draft_tokens": settings.max_draft_tokens, "n": settings.max_n}
    yield Case("the longest draft", draft)
