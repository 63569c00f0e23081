"""What a method can ask of an engine: generate, score, capture, resume, read a side memory.

KV crosses this interface as one tensor [layers, 2, tokens, kv_heads, head_dim] on the engine's
device: keys, then values.

A job runs on one model and holds that model's pages only until it ends. No job waits for another
while it holds pages, so two models cannot deadlock. Tensors that pass between jobs count against
the arena, which a request reserves once, before its first job.
"""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from kvmeld.engines.budget import Budget
from kvmeld.engines.grammar import Grammar
from kvmeld_adapters.models import LanguageModel
from kvmeld_kernels.side import SideMemory

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Sequence[tuple[int, float]] = ()
    schema: str | None = None  # of the JSON that the answer must be
    seed: int | None = None

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_p == 0

    @property
    def is_argmax(self) -> bool:
        """Whether it takes the model's own likeliest token."""
        penalties = self.repetition_penalty != 1, self.presence_penalty, self.frequency_penalty
        return self.greedy and not (any(penalties) or self.logit_bias or self.schema)

    def finish(self, token: int, count: int) -> Finish | None:
        """Why sampling ends with `token`, the job's `count`-th, if it does."""
        if token in self.stop_ids:
            return "stop"
        return "length" if count == self.max_tokens else None


class Capture(NamedTuple):
    """KV to return, from token `start` to the job's end. The last sampled token is included."""

    layers: list[int]
    start: int = 0
    rope: bool = True  # False: keys as they were before RoPE


@dataclass(frozen=True)
class Job:
    model: LanguageModel
    ids: Sequence[int]
    sampling: Sampling | None = None  # None: prefill only, as deep as the capture needs
    positions: Sequence[int] | None = None  # increasing, for `ids`; None: 0, 1, 2, ...
    resume: Tensor | None = None  # every layer's KV for some leading `ids`, but not the last
    side: SideMemory | None = None
    capture: Capture | None = None
    score: Sequence[int] = ()  # tokens whose log-probabilities come with each sampled token
    top: int | None = None  # or how many of the likeliest tokens' do
    scope: str = ""  # cached prefixes are shared only among jobs of one scope
    speculator: LanguageModel | None = None  # may guess ahead for a plain, greedy job
    expected: Sequence[int] = ()  # what it will probably write, for an engine to check in bulk
    grammar: Grammar | None = None  # `sampling.schema`, compiled

    @property
    def depth(self) -> int:
        """How many layers must run."""
        if self.capture and not self.sampling:
            return max(self.capture.layers) + 1
        return self.model.shape.layers

    @property
    def most_tokens(self) -> int:
        return len(self.ids) + (self.sampling.max_tokens if self.sampling else 0)


class Output(NamedTuple):
    """A job's progress. The last output has `finish`, and `kv` if the job captures."""

    token: int | None = None
    finish: Finish | None = None
    kv: Tensor | None = None
    logprobs: dict[int, float] | None = None  # the model's own, before any penalty or temperature
    queued: float = 0.0  # seconds spent waiting for pages since the previous output
    cached: int = 0  # with the first: prompt tokens that were found in the prefix cache
    guessed: int = 0  # tokens that a speculator offered since the previous output
    accepted: int = 0  # and those that were right

    @property
    def logprob(self) -> float:
        """The sampled token's, for a job with `score` or `top`."""
        assert self.logprobs and self.token is not None
        return self.logprobs[self.token]


class Engine(Protocol):
    device: torch.device
    dtype: torch.dtype
    arena: Budget  # bytes

    def context(self, model: LanguageModel) -> int:
        """How many positions a job on `model` may use."""

    def capacity(self, model: LanguageModel) -> int:
        """The most tokens, side memory included, for which one job on `model` can get pages."""

    def objection(self, model: LanguageModel, sampling: Sampling) -> str | None:
        """Why it cannot sample from `model` like that, if it cannot."""

    def usage(self) -> float:
        """The share of KV memory in use, in the fullest pool or the arena."""

    def run(self, job: Job) -> AsyncGenerator[Output, None]:
        """Run a job beside all others. Closing the generator cancels it and frees its pages."""

    async def wait_for_failure(self, stall_seconds: float) -> None:
        """Return once the engine can run no more jobs, or has work and is silent for that long."""

    def close(self) -> None:
        """Stop any processes that the engine started."""
