"""Answers requests: admits each, lets its method prepare the answering job, and runs that."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from kvmeld.engines.budget import Budget
from kvmeld.engines.interface import Engine, Job
from kvmeld.engines.options import EngineOptions
from kvmeld.events import Accepted, Event, Load, ModelInfo, RequestError, Started
from kvmeld.methods.alone import receiver_only, sharer_only
from kvmeld.methods.answer import write_answers
from kvmeld.methods.c2c import c2c
from kvmeld.methods.draft_kv import draft_kv
from kvmeld.methods.fused_prefixes import FusedPrefixes
from kvmeld.methods.pair import Pair
from kvmeld.methods.route import route
from kvmeld.methods.screening import is_costly, screen
from kvmeld.methods.t2t import t2t
from kvmeld.methods.t_c2c import t_c2c
from kvmeld.methods.turn import Control, Turn
from kvmeld.request import ChatRequest, Method

METHODS: dict[Method, Callable[[Turn], Awaitable[Job]]] = {
    "c2c": c2c,
    "draft_kv": draft_kv,
    "t2t": t2t,
    "t_c2c": t_c2c,
    "route": lambda turn: route(turn, METHODS[turn.pair.methods[0]]),
    "receiver_only": receiver_only,
    "sharer_only": sharer_only,
}


class Service:
    def __init__(self, pairs: list[Pair], engine: Engine, max_running: int) -> None:
        self.pairs, self.engine = {pair.name: pair.for_serving() for pair in pairs}, engine
        most = EngineOptions.cpu_prefix_tokens if engine.device.type == "cpu" else sys.maxsize
        self._prefixes = FusedPrefixes(engine.arena, most)
        self._turns, self._accepted, self._waiting = Budget(max_running), 0, 0

    def models(self) -> list[ModelInfo]:
        return [
            ModelInfo(
                pair.name,
                pair.receiver.name,
                [sharer.name for sharer in pair.sharers],
                list(pair.methods),
                min(map(self.engine.context, (pair.receiver, *pair.sharers))),
                pair.audit.model_dump() if pair.audit else None,
            )
            for pair in self.pairs.values()
        ]

    def load(self) -> Load:
        return Load(self._accepted - self._waiting, self._waiting, self.engine.usage())

    async def answer(
        self, request: ChatRequest, emit: Callable[[Event], None], control: Control | None = None
    ) -> None:
        """Emit the request's events, or raise `RequestError`. Cancelling frees what it holds."""
        pair, method = self._route(request)
        placed = False
        async with AsyncExitStack() as held:

            async def enter(kv_bytes: int) -> None:
                nonlocal placed
                budgets = [(self.engine.arena, kv_bytes)]
                if not placed:
                    self._accepted += 1
                    held.callback(self._leave)
                    emit(Accepted(pair.name))
                    placed, budgets = True, [(self._turns, 1), *budgets]
                self._waiting += 1
                try:
                    for budget, amount in budgets:
                        await held.enter_async_context(budget.hold(amount))
                finally:
                    self._waiting -= 1
                self._prefixes.trim()
                emit(Started())

            turn = Turn(
                request,
                pair,
                method,
                self.engine,
                self._prefixes,
                enter,
                emit,
                control or Control(),
            )
            if is_costly(request):
                await asyncio.to_thread(screen, turn)
            await write_answers(turn, job := await METHODS[method](turn))
        emit(turn.done(job))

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

    def _leave(self) -> None:
        self._accepted -= 1
