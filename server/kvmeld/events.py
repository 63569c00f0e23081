"""What a request gives back: `Accepted`, `Started`, `Drafted`s, `Delta`s, `Done`; or an error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

STAGES = ("queue", "sharer_prefill", "draft", "transfer", "receiver_prefill", "decode", "total")


class Accepted(NamedTuple):
    """The request is valid and has a place in the queue."""

    model: str


class Started(NamedTuple):
    """It has its turn. Until now, another worker could have taken it."""


class Drafted(NamedTuple):
    """More of the draft, for a stream that asked for it."""

    text: str


class Candidate(NamedTuple):
    raw: bytes  # a token's, which may be part of a character
    logprob: float


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


class Delta(NamedTuple):
    token: int
    text: str  # may lag behind the tokens, and catches up by the last one
    choice: int = 0
    finish: str | None = None  # with each choice's last token
    calls: Sequence[Call] = ()
    candidates: Sequence[Candidate] = ()  # if asked for: this token, then the likeliest
    logprobs: dict[int, float] | None = None  # by token, for an audit


@dataclass
class Work:
    """Tokens that one model handled for a request."""

    prompt: int = 0
    cached: int = 0  # of the prompt's
    generated: int = 0
    guessed: int = 0  # by a speculator
    accepted: int = 0  # of those


class Span(NamedTuple):
    stage: str
    start: float  # seconds since the epoch
    end: float


class Done(NamedTuple):
    prompt_tokens: int  # the answering model's
    method: str  # the way that `route` went
    adapters: list[str]
    draft_ids: list[int]
    draft: str | None  # None for a method with no draft
    confidence: float | None  # the receiver's, for `route`
    work: dict[str, Work]  # by role
    seconds: dict[str, float]  # by stage
    spans: list[Span]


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


Event = Accepted | Started | Drafted | Delta | Done | RequestError


class ModelInfo(NamedTuple):
    name: str
    receiver: str
    sharers: list[str]
    methods: list[str]  # the default first
    max_model_len: int
    audit: dict[str, Any] | None


class Load(NamedTuple):
    running: int  # slots, as is `waiting`: see `kvmeld.slots`
    waiting: int
    kv_usage: float
