"""Answers requests: admits each, lets its method prepare the answering job, and streams that."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from kvmeld.engines.budget import Budget
from kvmeld.engines.interface import Engine, Job
from kvmeld.events import Accepted, Delta, Done, Event, Load, ModelInfo, RequestError
from kvmeld.methods.alone import receiver_only, sharer_only
from kvmeld.methods.c2c import c2c
from kvmeld.methods.draft_kv import draft_kv
from kvmeld.methods.pair import Pair
from kvmeld.methods.text import TextStream
from kvmeld.methods.turn import Turn
from kvmeld.request import ChatRequest, Method

METHODS: dict[Method, Callable[[Turn], Awaitable[Job]]] = {
    "c2c": c2c,
    "draft_kv": draft_kv,
    "receiver_only": receiver_only,
    "sharer_only": sharer_only,
}


class Service:
    def __init__(
        self, pairs: list[Pair], engine: Engine, max_running: int, max_waiting: int
    ) -> None:
        self.pairs, self.engine = {pair.name: pair for pair in pairs}, engine
        self._turns, self._max_waiting, self._waiting = Budget(max_running), max_waiting, 0
        self._accepted = 0

    def models(self) -> list[ModelInfo]:
        return [
            ModelInfo(
                pair.name,
                pair.receiver.name,
                [link.sharer.name for link in pair.links],
                list(pair.methods),
                self.engine.context(pair.receiver),
            )
            for pair in self.pairs.values()
        ]

    def load(self) -> Load:
        return Load(self._accepted - self._waiting, self._waiting, self.engine.usage())

    async def answer(
        self, request: ChatRequest, emit: Callable[[Event], None], score: Sequence[int] = ()
    ) -> None:
        """Emit the request's events, or raise `RequestError`. Cancelling frees all that it holds.

        Each `Delta` carries the logits of the tokens in `score`.
        """
        pair, method = self._route(request)
        async with AsyncExitStack() as held:

            async def enter(kv_bytes: int) -> None:
                held.callback(self._accept())
                emit(Accepted(pair.name))
                self._waiting += 1
                try:
                    await held.enter_async_context(self._turns.hold(1))
                    await held.enter_async_context(self.engine.arena.hold(kv_bytes))
                finally:
                    self._waiting -= 1

            turn = Turn(request, pair, self.engine, enter)
            job = replace(await METHODS[method](turn), score=score)
            prefill = "sharer_prefill" if method == "sharer_only" else "receiver_prefill"
            finish = await _stream(turn, job, prefill, emit)
        sharer, ids = turn.draft or (None, [])
        text = sharer.tokenizer.decode(ids) if sharer else None
        emit(Done(finish, len(job.ids), method, turn.adapters, ids, text, turn.seconds))

    def _route(self, request: ChatRequest) -> tuple[Pair, Method]:
        names = ", ".join(self.pairs)
        if request.model is None and len(self.pairs) > 1:
            raise RequestError(f"model is required: choose from {names}", "model")
        pair = self.pairs.get(names if request.model is None else request.model)
        if pair is None:
            message = f"there is no model {request.model!r:.100}: choose from {names}"
            raise RequestError(message, "model", "model_not_found", 404)
        method = request.method or pair.methods[0]
        if method not in pair.methods:
            raise RequestError(
                f"{pair.name} serves {', '.join(pair.methods)}, not {method}", "method"
            )
        return pair, method

    def _accept(self) -> Callable[[], None]:
        """Take a place, and return the function that gives it up."""
        if self._accepted >= self._turns.total + self._max_waiting:
            raise RequestError("the server is full: try again shortly", None, "overloaded", 429)
        self._accepted += 1

        def leave() -> None:
            self._accepted -= 1

        return leave


async def _stream(turn: Turn, job: Job, prefill: str, emit: Callable[[Event], None]) -> str:
    """Emit the answer token by token, and return why it ended."""
    text = TextStream(job.model.tokenizer, turn.request.stop, job.ids[-1])
    async with aclosing(turn.run(job, prefill, "decode")) as outputs:
        async for output in outputs:
            assert output.token is not None
            piece = "" if output.finish == "stop" else text.push(output.token)
            if output.finish:
                piece += text.finish()
            emit(Delta(output.token, piece, output.scores))
            if text.stopped:
                return "stop"
    assert output.finish
    return output.finish
