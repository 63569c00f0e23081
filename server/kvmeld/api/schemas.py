"""The responses' shapes, and the OpenAPI document. Handlers build them as plain dictionaries."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import models_json_schema

from kvmeld.request import ChatRequest, Method
from kvmeld_adapters.checkpoints.scores import AuditScores

_QUESTION = "Where is the parcel?"
_EXAMPLES = {
    "question": {
        "messages": [{"role": "user", "content": "Why is the sky blue?"}],
        "max_tokens": 64,
    },
    "private evidence": {
        "messages": [{"role": "user", "content": _QUESTION}],
        "sharer_messages": [{"role": "user", "content": f"It is in locker nine. {_QUESTION}"}],
        "method": "t2t",
        "max_tokens": 32,
        "return_draft": True,
    },
    "stream of JSON": {
        "messages": [{"role": "user", "content": "Give the capital of Peru as JSON."}],
        "response_format": {"type": "json_object"},
        "max_tokens": 32,
        "stream": True,
    },
}
_STATUSES = {
    400: "A bad field, a limit passed, or a prompt that does not fit (`context_length_exceeded`).",
    401: "The API key is missing or wrong.",
    403: "A server with no key does not know the `Host`, or allow the `Origin`.",
    404: "There is no such model.",
    429: "The server is full. See `Retry-After`.",
    500: "A step failed.",
    503: "No worker is ready, or this request's was lost.",
    504: "The request passed its deadline.",
}


class _Shape(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TopLogprob(_Shape):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class Logprobs(_Shape):
    content: list[TokenLogprob]


class FunctionCall(_Shape):
    name: str
    arguments: str


class AnswerToolCall(_Shape):
    index: int | None = Field(None, description="In a stream.")
    id: str
    type: Literal["function"]
    function: FunctionCall


class AnswerMessage(_Shape):
    role: Literal["assistant"] = "assistant"
    content: str | None = None
    tool_calls: list[AnswerToolCall] = []
    draft: str | None = Field(None, description="In a stream with return_draft: more of the draft.")


class _AnyChoice(_Shape):
    index: int
    logprobs: Logprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    token_ids: list[int] = Field([], description="With return_token_ids.")


class Choice(_AnyChoice):
    message: AnswerMessage


class ChunkChoice(_AnyChoice):
    delta: AnswerMessage


class Usage(_Shape):
    """The first three count the answering model's tokens."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    sharer_prompt_tokens: int
    sharer_completion_tokens: int


class Collaboration(_Shape):
    method: Method = Field(description="For route, the way that it went.")
    adapters: list[str]
    draft_tokens: int
    draft: str = Field("", description="With return_draft.")
    draft_token_ids: list[int] = Field([], description="With return_draft and return_token_ids.")
    confidence: float = Field(0, description="For route: the receiver's mean log-probability.")
    timings_ms: dict[str, float]


class _AnyCompletion(_Shape):
    id: str
    created: int
    model: str


class ChatCompletion(_AnyCompletion):
    object: Literal["chat.completion"]
    choices: list[Choice]
    usage: Usage
    collaboration: Collaboration


class ChatCompletionChunk(_AnyCompletion):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    usage: Usage | None = None
    collaboration: Collaboration | None = Field(None, description="In the last chunk.")


class Error(_Shape):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(_Shape):
    error: Error


class ServedModel(_Shape):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "kvmeld"
    receiver: str
    sharers: list[str]
    methods: list[str] = Field(description="The default comes first.")
    max_model_len: int = Field(description="Tokens that every one of its language models holds.")
    audit: AuditScores | None


class ModelList(_Shape):
    object: Literal["list"] = "list"
    data: list[ServedModel]


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {
        status: {"model": ErrorResponse, "description": _STATUSES[status]}
        for status in statuses or _STATUSES
    }


def _reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{model.__name__}"}


COLLABORATE = {
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {
                "schema": _reference(ChatRequest),
                "examples": {name: {"value": body} for name, body in _EXAMPLES.items()},
            }
        },
    },
    "responses": {
        "200": {
            "description": "A completion. With `stream`: events that each hold a "
            "`ChatCompletionChunk` or an `ErrorResponse`, and then `[DONE]`.",
            "content": {
                "application/json": {"schema": _reference(ChatCompletion)},
                "text/event-stream": {},
            },
        }
    },
}


def add_components(document: dict[str, Any]) -> None:
    """FastAPI does not see the models of a handler that reads its own body."""
    models = ChatRequest, ChatCompletion, ChatCompletionChunk
    _, found = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    document["components"]["schemas"] |= found["$defs"]
