"""A chat request: OpenAI's fields, some of vLLM's, and ours."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator, model_validator

Method = Literal["c2c", "draft_kv", "t2t", "t_c2c", "route", "receiver_only", "sharer_only"]

MOST_MESSAGES = 4096

# OpenAI's fields that cannot change the answer.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_HARMLESS |= {"parallel_tool_calls"}

# Fields that are not supported, and the values at which they ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "tool_calls": [[]],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in _HARMLESS and value not in _NEUTRAL.get(name, [])
        }


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None  # chat templates have no place for it
    annotations: list[JsonValue] = []  # comes back when a client echoes an answer

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for index, part in enumerate(content):
            is_text = isinstance(part, dict) and part.get("type") == "text"
            if not is_text or not isinstance(part.get("text"), str):
                raise ValueError(f'part {index} must be {{"type": "text", "text": "..."}}')
        return "\n".join(part["text"] for part in content)

    def plain(self) -> dict[str, str]:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content,
        }


Conversation = Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES)]


class StreamOptions(_Object, extra="ignore"):
    include_usage: bool = False


class ChatRequest(_Object):
    model: str | None = None  # may be left out when there is only one
    messages: Conversation
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    ignore_eos: bool = False
    return_token_ids: bool = False
    chat_template_kwargs: dict[str, JsonValue] = {}
    continue_final_message: bool = False

    method: Method | None = None
    sharer_messages: Conversation | None = None
    max_draft_tokens: int | None = Field(None, ge=0)
    return_draft: bool = False
    route_threshold: float | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _has_a_prefix_to_continue(self) -> Self:
        ends_in_answer = len(self.messages) > 1 and self.messages[-1].role == "assistant"
        if self.continue_final_message and not ends_in_answer:
            raise ValueError("continue_final_message needs a last, assistant message after another")
        return self

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def prefix(self) -> str:
        """What the answer continues."""
        return self.messages[-1].content if self.continue_final_message else ""

    @property
    def conversation(self) -> Sequence[Mapping[str, str]]:
        """The messages without the prefix."""
        return [m.plain() for m in self.messages[: -1 if self.continue_final_message else None]]
