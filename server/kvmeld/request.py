"""A chat request: OpenAI's fields, some of vLLM's, and ours."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kvmeld.request_parts import (
    Message,
    RequestObject,
    ResponseFormat,
    Schema,
    StreamOptions,
    Tool,
)

Method = Literal["c2c", "draft_kv", "t2t", "t_c2c", "route", "receiver_only", "sharer_only"]

_MAX_BIASES = 1024

_Conversation = Annotated[list[Message], Field(min_length=1, fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Stops = Annotated[list[_Stop], Field(max_length=64, fail_fast=True)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TokenId = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,8})$")]


class ChatRequest(RequestObject):
    """Any other field that could change the answer is refused. A null counts as left out."""

    model: str | None = Field(None, description="May be left out when only one is served.")
    messages: _Conversation
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    n: int = Field(1, ge=1, description="Answers. They share one draft, or one fused prompt.")
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1, description="Wins over max_tokens.")
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=_MAX_BIASES, description="By the answering model's token ids."
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[
        _Stops,
        BeforeValidator(
            lambda s: [s] if isinstance(s, str) else s, json_schema_input_type=_Stop | _Stops
        ),
    ] = []
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: ResponseFormat = ResponseFormat()
    tools: list[Tool] = Field([], max_length=128, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    ignore_eos: bool = False
    return_token_ids: bool = False
    chat_template_kwargs: dict[str, JsonValue] = {}
    continue_final_message: bool = Field(
        False, description="The last, assistant message is a prefix of the answer."
    )

    method: Method | None = Field(None, description="The default is the adapter's.")
    sharer_messages: _Conversation | None = Field(
        None, description="What the sharer sees instead of messages. Refused for c2c."
    )
    max_draft_tokens: int | None = Field(None, ge=0)
    return_draft: bool = False
    route_threshold: float | None = Field(
        None, description="route escalates below this mean log-probability. Default: the audit's."
    )

    @field_validator("messages", "sharer_messages", mode="before")
    @classmethod
    def _not_too_many(cls, messages: Any, info: ValidationInfo) -> Any:
        """Counted before they are read, which for very many would hold up other requests."""
        most = (info.context or {}).get("max_messages")
        if most and isinstance(messages, list) and len(messages) > most:
            raise ValueError(f"this server takes at most {most} messages")
        return messages

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _not_too_many_biases(cls, biases: Any) -> Any:
        """pydantic checks a dictionary's length only after all of its items."""
        if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
            raise ValueError(f"at most {_MAX_BIASES} tokens may have a bias")
        return biases

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        last = self.messages[-1]
        ends_in_answer = self.messages[1:] and last.role == "assistant" and not last.tool_calls
        if self.continue_final_message and not ends_in_answer:
            raise ValueError("continue_final_message needs a last, assistant message after another")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if self.tool_choice not in ("none", "auto") and not self.forced_tools:
            raise ValueError("tool_choice names no tool among tools")
        if self.response_format.type != "text" and self.offered_tools:
            raise ValueError('response_format leaves no way to call tools: give tool_choice "none"')
        if self.answers_in_json and (self.ignore_eos or self.prefix):
            raise ValueError("an answer in JSON cannot ignore_eos, or continue a message")
        return self

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def prefix(self) -> str:
        """What the answer continues."""
        return self.messages[-1].content if self.continue_final_message else ""

    @property
    def conversation(self) -> Sequence[Mapping[str, Any]]:
        """The messages without the prefix."""
        return [m.plain() for m in self.messages[: -1 if self.continue_final_message else None]]

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def forced_tools(self) -> list[Tool]:
        """The answer must call one of these, if there are any."""
        if isinstance(choice := self.tool_choice, Tool):
            return [tool for tool in self.tools if tool.function.name == choice.function.name]
        return self.tools if choice == "required" else []

    @property
    def answers_in_json(self) -> bool:
        return bool(self.forced_tools) or self.response_format.type != "text"

    @property
    def schema_field(self) -> str:
        """The field that `answer_schema` comes from."""
        return "tools" if self.forced_tools else "response_format"

    @property
    def answer_schema(self) -> Schema | None:
        """The JSON that the answer must be, if it must."""
        if calls := [_call_schema(tool, index) for index, tool in enumerate(self.forced_tools)]:
            return {"anyOf": [*calls]}
        if named := self.response_format.json_schema:
            return named.definition
        return {"type": "object"} if self.response_format.type == "json_object" else None


def _call_schema(tool: Tool, index: int) -> Schema:
    def rebased(value: Any) -> Any:
        """The parameters' references start from their own root, which is now nested."""
        if isinstance(value, dict):
            inner = {key: rebased(item) for key, item in value.items()}
            if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
                inner["$ref"] = f"#/anyOf/{index}/properties/arguments{target[1:]}"
            return inner
        return [rebased(item) for item in value] if isinstance(value, list) else value

    arguments = rebased(tool.function.parameters or {"additionalProperties": False})
    return {
        "type": "object",
        "properties": {
            "name": {"const": tool.function.name},
            "arguments": {"type": "object"} | arguments,
        },
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
