"""What is sent and what comes back. Fields that a newer server adds are kept."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from pydantic import BaseModel, ConfigDict

Method = Literal["c2c", "draft_kv", "t2t", "t_c2c", "route", "receiver_only", "sharer_only"]
Messages = str | Sequence[Mapping[str, Any]]


class KvmeldError(Exception):
    def __init__(
        self,
        message: str,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class Options(TypedDict, total=False):
    model: str | None
    method: Method | None
    sharer_messages: Messages | None
    max_draft_tokens: int
    return_draft: bool
    route_threshold: float
    n: int
    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    stop: str | Sequence[str]
    logprobs: bool
    top_logprobs: int
    response_format: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    ignore_eos: bool
    return_token_ids: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any]


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Function(_Open):
    name: str
    arguments: str


class ToolCall(_Open):
    id: str
    type: str
    function: Function


class Message(_Open):
    role: str = "assistant"
    content: str | None = None
    tool_calls: list[ToolCall] = []
    draft: str | None = None  # in a stream


class TokenLogprob(_Open):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list["TokenLogprob"] = []


class Logprobs(_Open):
    content: list[TokenLogprob]


class _AnyChoice(_Open):
    index: int
    finish_reason: str | None
    logprobs: Logprobs | None
    token_ids: list[int] | None = None


class Choice(_AnyChoice):
    message: Message


class ChunkChoice(_AnyChoice):
    delta: Message


class Usage(_Open):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    sharer_prompt_tokens: int
    sharer_completion_tokens: int


class Collaboration(_Open):
    method: str
    adapters: list[str]
    draft_tokens: int
    timings_ms: dict[str, float]
    draft: str | None = None
    draft_token_ids: list[int] | None = None
    confidence: float | None = None


class Completion(_Open):
    id: str
    model: str
    choices: list[Choice]
    usage: Usage
    collaboration: Collaboration

    @property
    def text(self) -> str:
        """The first choice's."""
        return self.choices[0].message.content or ""


class Chunk(_Open):
    """The last one has `usage` and `collaboration`."""

    id: str
    model: str
    choices: list[ChunkChoice]
    usage: Usage | None = None
    collaboration: Collaboration | None = None

    @property
    def text(self) -> str:
        """More of the first choice."""
        return "".join(choice.delta.content or "" for choice in self.choices if choice.index == 0)

    @property
    def draft(self) -> str:
        return "".join(choice.delta.draft or "" for choice in self.choices)


class Model(_Open):
    id: str
    receiver: str
    sharers: list[str]
    methods: list[str]
    max_model_len: int
    audit: dict[str, Any] | None
