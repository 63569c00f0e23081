"""One request, as a method sees it: prompts, limits, the engine, and a clock for its stages."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

import torch

from kvmeld.engines.interface import Engine, Job, Output, Sampling
from kvmeld.events import STAGES, RequestError
from kvmeld.methods.drafts import collect_draft, no_message
from kvmeld.methods.pair import Pair
from kvmeld.request import ChatRequest, Method
from kvmeld_adapters.chat import MOST_CHARACTERS_A_TOKEN, Messages, Prompt
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.messages import Message
from kvmeld_adapters.models import LanguageModel


def too_long(message: str) -> RequestError:
    return RequestError(message, "messages", "context_length_exceeded")


class Control(NamedTuple):
    """What an audit changes in a request. HTTP cannot reach it."""

    draft: Message | None = None  # instead of the one that the sharer would write
    donors: Sequence[Messages] = ()  # what a fuser's sharer reads instead; their mean is fused
    score: Sequence[int] = ()  # tokens whose log-probabilities each `Delta` carries


class Turn:
    """A method checks all that it can, calls `admit`, and only then runs jobs."""

    def __init__(
        self,
        request: ChatRequest,
        pair: Pair,
        method: Method,
        engine: Engine,
        enter: Callable[[int], Awaitable[None]],
        control: Control,
    ) -> None:
        self.request, self.pair, self.engine, self._enter = request, pair, engine, enter
        self.method, self.control = method, control
        self.adapters: list[str] = []
        self.draft: list[int] | None = None
        self.confidence: float | None = None
        self.once_admitted: Callable[[], Awaitable[None]] | None = None
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self._start = self._lap = time.perf_counter()

    def render(self, model: LanguageModel, messages: Messages, prefix: str = "") -> Prompt:
        options, context = self.request.chat_template_kwargs, self.engine.context(model)
        size = (
            sum(len(message["content"]) for message in messages) + len(prefix) + len(str(options))
        )
        if size > context * MOST_CHARACTERS_A_TOKEN:
            raise too_long(f"{model.name} holds {context} tokens; {size} characters cannot fit")
        try:
            prompt = model.tokenizer.render(messages, prefix, options)
        except InputError as error:
            raise RequestError(str(error), "messages") from error
        if not prompt.ids:
            raise RequestError(f"the prompt of {model.name} is empty", "messages")
        return prompt

    def room(
        self, model: LanguageModel, used: int, wanted: int | None, default: int = 0, side: int = 0
    ) -> int:
        """How many tokens `model` may write after `used`. A `default` shrinks to fit; 0 is all."""
        limit = min(self.engine.context(model), self.engine.capacity(model) - side)
        if used + (1 if wanted is None else wanted) > limit:
            beside = f" beside a draft of {side}" if limit < self.engine.context(model) else ""
            more = f" and {wanted} more were asked for" if wanted else ""
            holds = f"{model.name} holds {max(limit, 0)} tokens{beside}"
            raise too_long(f"{holds}, but its prompt has {used}{more}")
        return min(limit - used, default or limit) if wanted is None else wanted

    def answer_job(
        self,
        model: LanguageModel,
        ids: Sequence[int],
        positions: Sequence[int] | None = None,
        side: int = 0,
        default_tokens: int = 0,
    ) -> Job:
        """The job that writes the answer, leaving room for a side memory of `side` tokens."""
        request, generation = self.request, model.generation

        def setting(name: str, *defaults: Any) -> Any:
            return next(v for v in (getattr(request, name), *defaults) if v is not None)

        def sampled(name: str, default: float) -> Any:
            return setting(name, getattr(generation, name), default)

        used = positions[-1] + 1 if positions else len(ids)
        own_temperature = generation.temperature if generation.do_sample else 0.0
        sampling = Sampling(
            self.room(model, used, request.most_tokens, default_tokens, side),
            stop_ids=frozenset() if request.ignore_eos else model.end_ids,
            temperature=setting("temperature", self.pair.temperature, own_temperature, 1.0),
            top_k=min(max(sampled("top_k", 0), 0), model.config.vocab_size),
            top_p=sampled("top_p", 1.0),
            min_p=sampled("min_p", 0.0),
            repetition_penalty=sampled("repetition_penalty", 1.0),
            seed=request.seed,
        )
        top = request.top_logprobs if request.logprobs else None
        return Job(model, ids, sampling, positions, score=self.control.score, top=top)

    def kv_bytes(self, model: LanguageModel, layers: int, tokens: int) -> int:
        return tokens * model.kv_bytes(self.engine.dtype, layers)

    async def admit(self, kv_bytes: int = 0) -> None:
        """Wait for a turn, and for room to keep `kv_bytes` between jobs until the request ends.

        It may be called again, if it took no room before.
        """
        if kv_bytes > self.engine.arena.total:
            raise too_long(
                f"the request would pass {kv_bytes} bytes of KV between the models, "
                f"and this server has room for {self.engine.arena.total}"
            )
        await self._enter(kv_bytes)
        self.lap("queue")
        hook, self.once_admitted = self.once_admitted, None
        if hook:
            await hook()

    async def write_draft(self, job: Job) -> Message:
        if self.control.draft is not None:
            message = self.control.draft
        elif job.sampling and not job.sampling.max_tokens:
            message = no_message()
        else:
            message = await collect_draft(job.model, self.run(job, "sharer_prefill", "draft"))
        self.draft = message.ids
        return message._replace(kv=message.kv.to(self.engine.device))

    async def run(self, job: Job, prefill: str, decode: str = "") -> AsyncGenerator[Output, None]:
        """Run a job. Its time counts as the stage `prefill` up to its first output."""
        stage = prefill
        async with aclosing(self.engine.run(job)) as outputs:
            async for output in outputs:
                self.lap(stage, output.queued)
                stage = decode
                yield output

    def lap(self, stage: str, queued: float = 0.0) -> None:
        """Count the time since the previous lap as `stage`."""
        if self.engine.device.type == "cuda":
            torch.cuda.current_stream(self.engine.device).synchronize()
        now = time.perf_counter()
        queued = min(queued, now - self._lap)
        self.seconds["queue"] += queued
        self.seconds[stage] += now - self._lap - queued
        self.seconds["total"], self._lap = now - self._start, now
