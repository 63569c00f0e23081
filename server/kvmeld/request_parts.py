"""The objects inside a chat request: messages, tools and response formats."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic_core import from_json

# OpenAI's fields that cannot change the answer.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_HARMLESS |= {
    "prompt_cache_retention",
    "parsed",
    "parsed_arguments",
    "draft",
}  # the last are echoes

# Fields that are not supported, and the values at which they ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {"modalities": [["text"]], "reasoning_effort": ["none"]}

_MAX_FIELDS = 128  # of one object: each unknown field would cost an error of its own

Schema = dict[str, JsonValue]


class RequestObject(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"an object may have at most {_MAX_FIELDS} fields")
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in _HARMLESS and value not in _NEUTRAL.get(name, [])
        }


class TextPart(RequestObject):
    type: Literal["text"]
    text: str


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for index, part in enumerate(content):
        is_text = isinstance(part, dict) and part.get("type") == "text"
        if not is_text or not isinstance(part.get("text"), str):
            raise ValueError(f'part {index} must be {{"type": "text", "text": "..."}}')
    return "\n".join(part["text"] for part in content)


class CalledFunction(RequestObject):
    name: str
    arguments: str

    @cached_property
    def parsed_arguments(self) -> Any:
        """Chat templates take the arguments as an object. Those that are not JSON stay text."""
        try:
            return from_json(self.arguments)
        except (ValueError, TypeError):
            return self.arguments


class ToolCall(RequestObject):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None  # comes back when a client echoes a streamed call

    def plain(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.parsed_arguments}
        return {"id": self.id, "type": self.type, "function": function}


class Message(RequestObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart])
    ] = Field("", description="Text, or text parts, which are joined with newlines.")
    name: str | None = Field(None, description="Ignored: chat templates have no place for it.")
    annotations: list[JsonValue] = []  # comes back when a client echoes an answer
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message has tool_calls")
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise ValueError("content is required")
        return self

    def plain(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        message: dict[str, Any] = {"role": role, "content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [call.plain() for call in self.tool_calls]
        return message | ({"tool_call_id": self.tool_call_id} if self.tool_call_id else {})


class Function(RequestObject):
    name: str = Field(min_length=1, max_length=128)
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = Field(False, description="Arguments are constrained only if a call is forced.")


class Tool(RequestObject):
    type: Literal["function"]
    function: Function


class NamedSchema(RequestObject):
    name: str = ""
    description: str = ""
    definition: Schema = Field({"type": "object"}, alias="schema")
    strict: bool = Field(True, description="The schema is always enforced.")


class ResponseFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with, and only with, the type json_schema")
        return self


class StreamOptions(RequestObject, extra="ignore"):
    include_usage: bool = False
