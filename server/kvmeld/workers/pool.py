"""All of the workers: which one gets a request, and what happens when one is lost."""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import count

from kvmeld.events import Accepted, Done, Event, Load, ModelInfo, RequestError, Started
from kvmeld.request import ChatRequest
from kvmeld.settings import Settings
from kvmeld.slots import shared_slots, slots_for
from kvmeld.tasks import all_or_first_error
from kvmeld.workers.handle import Worker, WorkerStoppedError
from kvmeld_adapters.errors import InputError

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0  # seconds before a restart
_MOST_MOVES = 2  # a request may be what kills its workers
_MOST_UNREAD_EVENTS = 8192
_AFFINITY_SLACK = 4  # slots by which the worker that holds a prefix may be busier
_REMEMBERED_CONVERSATIONS = 10_000


class Ticket:
    """A request in flight. It ends with `Done` or an error, which `receive` raises.

    None in its inbox only wakes the reader.
    """

    def __init__(self, key: int, request: ChatRequest, scope: str, slots: int) -> None:
        self.key, self.request, self.scope, self.slots = key, request, scope, slots
        self.inbox: asyncio.Queue[Event | None] = asyncio.Queue()
        self.worker: Worker | None = None
        self.accepted = self.started = self.ended = False
        self.moves = 0
        self.on_event: Callable[[Event], None] = lambda event: None  # as it arrives, read or not
        self.deadline: asyncio.TimerHandle | None = None

    async def receive(self) -> Event | None:
        if isinstance(event := await self.inbox.get(), RequestError):
            raise event
        return event


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.workers = [Worker(settings, index) for index in range(settings.worker_count)]
        self.models: list[ModelInfo] = []
        self.restarts: Counter[int] = Counter()
        self.started = asyncio.Event()  # every worker has been ready once
        self._ever_ready: set[Worker] = set()
        self._tickets: dict[int, Ticket] = {}
        self._slots: Counter[Worker] = Counter()  # running and waiting
        self._keys = count()
        self._homes: OrderedDict[int, Worker] = OrderedDict()  # by conversation

    async def run(self) -> None:
        """Keep the workers running until cancelled. Raises if one cannot start the first time."""
        try:
            await all_or_first_error(map(self._supervise, self.workers))
        finally:
            self.end_all()

    def ready(self) -> list[Worker]:
        """The workers that can serve. Raises if there is none."""
        if not (workers := [worker for worker in self.workers if worker.channel]):
            state = "restarting" if self._ever_ready else "still loading its models"
            raise RequestError(f"the server is {state}", None, "unavailable", 503)
        return workers

    def submit(self, request: ChatRequest, scope: str) -> Ticket:
        """`scope` names who may share its cached prefixes. Give the ticket to `end` at the last."""
        slots = slots_for(request.n, self._settings.max_running)
        ticket = Ticket(next(self._keys), request, scope, slots)
        seconds = self._settings.request_timeout
        self._dispatch(ticket)
        self._tickets[ticket.key] = ticket
        late = RequestError(f"the request took over {seconds:g} s", None, "deadline_exceeded", 504)
        ticket.deadline = asyncio.get_running_loop().call_later(seconds, self.end, ticket, late)
        return ticket

    def end(self, ticket: Ticket, last: Done | RequestError) -> None:
        """Give a request its last event, and stop any work on it. Only the first call counts."""
        if self._tickets.pop(ticket.key, None) is None:
            return
        assert ticket.deadline and ticket.worker
        ticket.ended = True
        ticket.deadline.cancel()
        self._unassign(ticket)
        if ticket.worker.channel and isinstance(last, RequestError):
            ticket.worker.channel.send(ticket.key, "cancel")
        ticket.inbox.put_nowait(last)
        asyncio.get_running_loop().call_soon(ticket.on_event, last)  # once the client has it

    def end_all(self) -> None:
        for ticket in list(self._tickets.values()):
            self.end(ticket, RequestError("the server is shutting down", None, "unavailable", 503))

    async def loads(self) -> list[Load]:
        return await asyncio.gather(*(worker.load() for worker in self.workers))

    def _dispatch(self, ticket: Ticket) -> None:
        settings, request = self._settings, ticket.request
        worker = min(self.ready(), key=self._slots.__getitem__)
        running = settings.max_running if request.n == 1 else shared_slots(settings.max_running)
        if not ticket.moves and self._slots[worker] + ticket.slots > running + settings.max_waiting:
            raise RequestError("the server is full: try again shortly", None, "overloaded", 429)
        if len(self.workers) > 1:
            opening = next((m.content for m in request.messages if m.role == "user"), "")
            conversation = hash((ticket.scope, request.model, request.messages[0].content, opening))
            home = self._homes.pop(conversation, worker)
            room = min(self._slots[worker] + _AFFINITY_SLACK, running - ticket.slots)
            worker = self._homes[conversation] = (
                home if home.channel and self._slots[home] <= room else worker
            )
            if len(self._homes) > _REMEMBERED_CONVERSATIONS:
                self._homes.popitem(last=False)
        assert worker.channel
        worker.channel.send(ticket.key, request, ticket.scope)
        worker.keys.add(ticket.key)
        self._slots[worker] += ticket.slots
        ticket.worker = worker

    def _unassign(self, ticket: Ticket) -> None:
        if ticket.worker and ticket.key in ticket.worker.keys:
            ticket.worker.keys.remove(ticket.key)
            self._slots[ticket.worker] -= ticket.slots

    def _deliver(self, key: int, event: Event) -> None:
        ticket = self._tickets[key]
        if isinstance(event, Done | RequestError):
            self.end(ticket, event)
        elif isinstance(event, Started):
            ticket.started = True
        elif ticket.inbox.qsize() >= _MOST_UNREAD_EVENTS:
            self.end(ticket, RequestError("the client reads too slowly", None, "slow_reader", 408))
        elif not (isinstance(event, Accepted) and ticket.accepted):  # as after a move
            ticket.accepted = True
            ticket.on_event(event)
            ticket.inbox.put_nowait(event)

    async def _supervise(self, worker: Worker) -> None:
        pause, ready_at = _FIRST_PAUSE, None

        def ready(models: list[ModelInfo]) -> None:
            nonlocal ready_at
            self.models, ready_at = models, time.monotonic()
            self._ever_ready.add(worker)
            if len(self._ever_ready) == len(self.workers):
                self.started.set()

        while True:
            try:
                await worker.run(ready, self._deliver)
            except (WorkerStoppedError, InputError, OSError) as error:
                if worker not in self._ever_ready:
                    raise
                if ready_at and time.monotonic() - ready_at > _LONGEST_PAUSE:
                    pause = _FIRST_PAUSE
                log.error("Restarting in %g s, because %s", pause, error)
            self._rescue(worker)
            await asyncio.sleep(pause)
            self.restarts[worker.index] += 1
            pause, ready_at = min(2 * pause, _LONGEST_PAUSE), None

    def _rescue(self, worker: Worker) -> None:
        lost = RequestError("the worker was lost: try again", None, "worker_lost", 503)
        for ticket in [self._tickets[key] for key in sorted(worker.keys)]:
            self._unassign(ticket)
            ticket.moves += 1
            try:
                if ticket.started or ticket.moves > _MOST_MOVES:
                    raise lost
                self._dispatch(ticket)
            except RequestError:
                self.end(ticket, lost.with_traceback(None))
