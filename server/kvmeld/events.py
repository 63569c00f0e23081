"""What a request gives back: `Accepted`, any number of `Delta`s, then `Done`; or an error."""

from dataclasses import dataclass
from typing import NamedTuple

STAGES = ("queue", "sharer_prefill", "draft", "transfer", "receiver_prefill", "decode", "total")


class Accepted(NamedTuple):
    """The request is valid and has a place in the queue."""

    model: str


class Delta(NamedTuple):
    token: int
    text: str  # may lag behind the tokens, and catches up by the last one
    logprobs: dict[int, float] | None = None


class Done(NamedTuple):
    finish_reason: str
    prompt_tokens: int
    method: str
    adapters: list[str]
    draft_ids: list[int]
    draft: str | None  # None for a method with no draft
    seconds: dict[str, float]  # by stage


@dataclass
class RequestError(Exception):
    """A refusal or failure, in the terms of OpenAI's error object."""

    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return RequestError, (self.message, self.param, self.code, self.status)

    def __str__(self) -> str:
        return self.message


Event = Accepted | Delta | Done | RequestError


class ModelInfo(NamedTuple):
    name: str
    receiver: str
    sharers: list[str]
    methods: list[str]  # the default first
    max_model_len: int


class Load(NamedTuple):
    running: int
    waiting: int
    kv_usage: float
