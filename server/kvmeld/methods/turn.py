"""One request, as a method sees it: prompts, limits, the engine, and a clock for its stages."""

import asyncio
from collections import defaultdict
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Sequence,
)
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from kvmeld.engines.grammar import Grammar
from kvmeld.engines.interface import Engine, Job, Output, Sampling
from kvmeld.events import Done, Drafted, Event, RequestError, Work
from kvmeld.methods.clock import Clock
from kvmeld.methods.drafts import collect_draft, no_message
from kvmeld.methods.fused_prefixes import FusedPrefixes
from kvmeld.methods.pair import Pair
from kvmeld.methods.text import TextStream
from kvmeld.methods.tools import check_tools
from kvmeld.request import ChatRequest, Method
from kvmeld_adapters.chat import MOST_CHARACTERS_A_TOKEN, Messages, Prompt
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.messages import Message
from kvmeld_adapters.models import LanguageModel

T = TypeVar("T")

_SMALL_CHARACTERS, _SMALL_MESSAGES = 16_384, 64  # these take a few milliseconds to render


def _is_large(request: ChatRequest) -> bool:
    """Tools, template variables and schemas are taken to be large without being measured."""
    messages = (*request.messages, *(request.sharer_messages or ()))
    return bool(
        len(messages) > _SMALL_MESSAGES
        or sum(len(message.content) for message in messages) > _SMALL_CHARACTERS
        or any(message.tool_calls or message.tool_call_id for message in messages)
        or request.tools
        or request.chat_template_kwargs
        or request.answers_in_json
        or request.logprobs
    )


def _characters(value: Any) -> int:
    """In the strings of a JSON value, keys included."""
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(_characters, value.values()))
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def too_long(message: str) -> RequestError:
    return RequestError(message, "messages", "context_length_exceeded")


class Control(NamedTuple):
    """What the server, or an audit, adds to a request. A caller over HTTP sets none of it."""

    draft: Message | None = None  # instead of the one that the sharer would write
    donors: Sequence[Messages] = ()  # what a fuser's sharer reads instead; their mean is fused
    score: Sequence[int] = ()  # tokens whose log-probabilities are wanted
    scored: bool = False  # each `Delta` carries those, and its own token's
    scope: str = ""  # who may share its cached prefixes


class Turn:
    """A method checks all that it can, calls `admit`, and only then runs jobs."""

    def __init__(
        self,
        request: ChatRequest,
        pair: Pair,
        method: Method,
        engine: Engine,
        prefixes: FusedPrefixes,
        enter: Callable[[int], Awaitable[None]],
        emit: Callable[[Event], None],
        control: Control,
    ) -> None:
        self.request, self.pair, self.engine, self._enter = request, pair, engine, enter
        self.method, self.control, self.emit, self.prefixes = method, control, emit, prefixes
        self.adapters: list[str] = []
        self.confidence: float | None = None
        self.grammar: Grammar | None = None  # set by `screen`
        self.once_admitted: Callable[[], Awaitable[None]] | None = None
        self._is_large = _is_large(request)
        self._prompts: list[tuple[tuple[LanguageModel, Messages, str], Prompt]] = []
        self._draft: list[int] | None = None
        self._work: defaultdict[str, Work] = defaultdict(Work)
        self._clock = Clock(engine.device)
        self.lap = self._clock.lap

    @property
    def schema(self) -> str | None:
        """Of the JSON that the answer must be."""
        return self.grammar.schema if self.grammar else None

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call `work`: on a thread, if the request is large enough for it to hold up others."""
        if self._is_large:
            return await asyncio.to_thread(work, *arguments)
        return work(*arguments)

    def render(self, model: LanguageModel, messages: Messages, prefix: str = "") -> Prompt:
        """Each prompt is rendered once, so it can be prepared through `offload`."""
        for inputs, prompt in self._prompts:
            if inputs == (model, messages, prefix):
                return prompt
        prompt = self._render(model, messages, prefix)
        self._prompts.append(((model, messages, prefix), prompt))
        return prompt

    def _render(self, model: LanguageModel, messages: Messages, prefix: str) -> Prompt:
        request, context, tokenizer = self.request, self.engine.context(model), model.tokenizer
        options, holds = request.chat_template_kwargs, f"{model.name} holds {context} tokens"
        tools = [tool.model_dump(exclude_unset=True) for tool in request.offered_tools]
        size = _characters([*messages, prefix, options, tools])
        if size > context * MOST_CHARACTERS_A_TOKEN:
            raise too_long(f"{holds}; {size} characters cannot fit")
        try:
            text = tokenizer.apply_template(messages, options, tools) + prefix
        except InputError as error:
            raise RequestError(str(error), "messages") from error
        if tokenizer.far_exceeds(text, context):  # nearer than that, the method decides
            raise too_long(f"{holds}, but its prompt has over twice as many")
        if not (prompt := tokenizer.encode(text)).ids:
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
        check_tools(model, request)
        bias = [(int(token), value) for token, value in request.logit_bias.items()]
        if any(token >= model.config.vocab_size for token, _ in bias):
            message = f"the token ids of {model.name} are below {model.config.vocab_size}"
            raise RequestError(message, "logit_bias")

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
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=bias,
            schema=self.schema,
            seed=request.seed,
        )
        if reason := self.engine.objection(model, sampling):
            raise RequestError(reason)
        top = request.top_logprobs if request.logprobs or self.control.scored else None
        score = self.control.score
        return Job(model, ids, sampling, positions, score=score, top=top, grammar=self.grammar)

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
            job = replace(job, speculator=self.pair.speculator if job.sampling else None)
            async with aclosing(self.run(job, "sharer_prefill", "draft")) as outputs:
                shown = self.request.stream and self.request.return_draft
                message = await collect_draft(
                    job.model, self._show(job, outputs) if shown else outputs
                )
        self._draft = message.ids
        return message._replace(kv=message.kv.to(self.engine.device))

    async def _show(self, job: Job, outputs: AsyncIterable[Output]) -> AsyncIterator[Output]:
        text = TextStream(job.model.tokenizer, (), None)
        async for output in outputs:
            piece = "" if output.token is None else text.push(output.token)
            if piece := piece + (text.finish() if output.finish else ""):
                self.emit(Drafted(piece))
            yield output

    async def run(
        self, job: Job, prefill: str, decode: str = "", count_prompt: bool = True
    ) -> AsyncGenerator[Output, None]:
        """Run a job. Its time counts as the stage `prefill` up to its first output."""
        stage, work = prefill, self._work[prefill.removesuffix("_prefill")]
        resumed = 0 if job.resume is None else job.resume.shape[2]
        work.prompt += len(job.ids) - resumed if count_prompt else 0
        async with aclosing(self.engine.run(replace(job, scope=self.control.scope))) as outputs:
            async for output in outputs:
                self.lap(stage, output.queued)
                stage = decode
                work.cached += output.cached if count_prompt and not resumed else 0
                work.generated += output.token is not None
                work.guessed += output.guessed
                work.accepted += output.accepted
                yield output

    def done(self, answer: Job) -> Done:
        ids = self._draft or []
        text = (
            None if self._draft is None else self.pair.sharer.tokenizer.decode(ids).rstrip("\ufffd")
        )
        spent = dict(self._work), self._clock.seconds, self._clock.spans
        return Done(len(answer.ids), self.method, self.adapters, ids, text, self.confidence, *spent)
