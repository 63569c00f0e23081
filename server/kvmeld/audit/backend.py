"""What answers an audit's requests: the service behind HTTP, or the benchmark's baseline."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvmeld.events import Delta, Done, Event, RequestError
from kvmeld.methods.drafts import make_messages
from kvmeld.methods.service import Service
from kvmeld.methods.turn import Control
from kvmeld.request import ChatRequest
from kvmeld_adapters.messages import Ask, Message
from kvmeld_adapters.models import LanguageModel


class Answer(NamedTuple):
    text: str
    scores: Sequence[float] = ()  # the first token's log-probabilities, for `Control.score`
    logprobs: Sequence[float] = ()  # of its own tokens
    prompt_tokens: int = 0
    answer_tokens: int = 0
    overflowed: bool = False  # the draft, as text, did not fit in the receiver's context


class Backend(Protocol):
    def context(self, model: LanguageModel) -> int: ...

    def messages(self, asks: Sequence[Ask], layers: list[int]) -> list[Message]: ...

    def answer(self, requests: Sequence[tuple[ChatRequest, Control]]) -> list[Answer]: ...


class Served:
    """Implements `Backend`. Each call's requests run together, on the engine's event loop."""

    def __init__(self, service: Service, loop: asyncio.Runner) -> None:
        self._service, self._loop, self.context = service, loop, service.engine.context
        (self.pair,) = service.pairs.values()

    def messages(self, asks: Sequence[Ask], layers: list[int]) -> list[Message]:
        return self._loop.run(make_messages(self._service.engine, self.pair.sharer, asks, layers))

    def answer(self, requests: Sequence[tuple[ChatRequest, Control]]) -> list[Answer]:
        async def together() -> list[Answer]:
            return await asyncio.gather(*(self._answer(*each) for each in requests))

        return self._loop.run(together())

    async def _answer(self, request: ChatRequest, control: Control) -> Answer:
        events: list[Event] = []
        try:
            await self._service.answer(request, events.append, control._replace(scored=True))
        except RequestError as error:
            if error.code != "context_length_exceeded" or request.method != "t2t":
                raise
            return Answer("", overflowed=True)
        deltas, done = [event for event in events if isinstance(event, Delta)], events[-1]
        assert isinstance(done, Done)
        first = deltas[0].logprobs or {}
        return Answer(
            "".join(delta.text for delta in deltas),
            [first[token] for token in control.score],
            [delta.logprobs[delta.token] for delta in deltas if delta.logprobs],
            done.prompt_tokens,
            len(deltas),
        )
