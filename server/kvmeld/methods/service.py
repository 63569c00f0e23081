"""Answers requests: admits each, lets its method prepare the answering job, and runs that."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from kvmeld.engines.budget import Budget
from kvmeld.engines.grammar import vocabulary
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
from kvmeld.methods.screening import screen
from kvmeld.methods.t2t import t2t
from kvmeld.methods.t_c2c import t_c2c
from kvmeld.methods.turn import Control, Turn
from kvmeld.request import ChatRequest, Method
from kvmeld.slots import shared_slots, slots_for

METHODS: dict[Method, Callable[[Turn], Awaitable[Job]]] = {
    "c2c": c2c,
    "draft_kv": draft_kv,
    "t2t": t2t,
    "t_c2c": t_c2c,
    "route": lambda turn: route(turn, METHODS[turn.pair.methods[0]]),
    "receiver_only": receiver_only,
    "sharer_only": sharer_only,
}

# PyTorch releases the GIL in every operation. While a thread prepares a large request, Python's
# default of 5 ms would be added to each operation of a step.
_GIL_SWITCH_SECONDS = 5e-5


class Service:
    def __init__(self, pairs: list[Pair], engine: Engine, max_running: int) -> None:
        self.pairs, self.engine = {pair.name: pair.for_serving() for pair in pairs}, engine
        most = EngineOptions.cpu_prefix_tokens if engine.device.type == "cpu" else sys.maxsize
        self._prefixes = FusedPrefixes(engine.arena, most)
        self._slots, self._shared_slots = Budget(max_running), Budget(shared_slots(max_running))
        self._accepted = self._waiting = 0  # slots

    def prepare_to_serve(self) -> None:
        """For live requests, unlike an audit's: use the real date, and let none stall another."""
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        for pair in self.pairs.values():
            for model in pair.receiver, *pair.sharers:
                model.tokenizer.date = None
            for model in pair.receiver, pair.sharer:
                vocabulary(model)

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
        placed, slots = False, slots_for(request.n, self._slots.total)
        async with AsyncExitStack() as held:

            async def enter(kv_bytes: int) -> None:
                nonlocal placed
                budgets = [(self.engine.arena, kv_bytes)]
                if not placed:
                    self._accepted += slots
                    held.callback(self._leave, slots)
                    emit(Accepted(pair.name))
                    shared = self._shared_slots, slots if request.n > 1 else 0
                    placed, budgets = True, [shared, (self._slots, slots), *budgets]
                self._waiting += slots
                try:
                    for budget, amount in budgets:
                        await held.enter_async_context(budget.hold(amount))
                finally:
                    self._waiting -= slots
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
            await turn.offload(screen, turn)
            await write_answers(turn, job := await METHODS[method](turn), slots)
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

    def _leave(self, slots: int) -> None:
        self._accepted -= slots
