"""The pool's rules, with no process behind it."""

import asyncio
from types import SimpleNamespace

import pytest

from kvmeld.events import Accepted, Delta, RequestError
from kvmeld.request import ChatRequest
from kvmeld.settings import load_settings
from kvmeld.workers.handle import Worker, WorkerStoppedError
from kvmeld.workers.pool import Pool
from support import run, user

REQUEST = ChatRequest.model_validate({"messages": user("x")})


def connected(**settings):
    pool, sent = Pool(load_settings(None, **settings)), []
    for worker in pool.workers:
        worker.channel = SimpleNamespace(send=lambda *message: sent.append(message))
    return pool, sent


def test_a_reader_that_falls_far_behind_is_cut_off():
    async def flood():
        pool, sent = connected()
        ticket = pool.submit(REQUEST, "")
        while pool.workers[0].keys:
            pool._deliver(ticket.key, Delta(1, "x"))
        assert sent[-1] == (ticket.key, "cancel") and ticket.inbox.qsize() < 10_000
        with pytest.raises(RequestError, match="reads too slowly"):
            while await ticket.receive():
                pass

    run(flood())


def test_a_request_that_kills_its_workers_is_not_passed_on_for_ever():
    async def poison():
        pool, _ = connected(workers=5)
        ticket = pool.submit(REQUEST, "")
        while ticket.worker.keys:
            pool._deliver(ticket.key, Accepted("m"))
            ticket.worker.channel = None
            pool._rescue(ticket.worker)
        assert len(pool.ready()) == 2 and await ticket.receive() == Accepted("m")
        with pytest.raises(RequestError, match="was lost"):
            await ticket.receive()

    run(poison())


def test_a_request_counts_as_its_answers_and_leaves_room_for_single_ones():
    async def fill():
        pool, _ = connected(max_running=8, max_waiting=2)
        many = REQUEST.model_copy(update={"n": 4})
        tickets = [pool.submit(many, "") for _ in range(2)]
        for request, room in (many, 0), (REQUEST, 2):
            tickets += [pool.submit(request, "") for _ in range(room)]
            with pytest.raises(RequestError, match="is full"):
                pool.submit(request, "")
        for ticket in tickets[1:]:
            pool.end(ticket, RequestError("gone"))
        pool.submit(many, "")
        pool.end_all()

    run(fill())


def test_restarts_back_off(monkeypatch):
    pauses = []

    async def crash(self, ready, deliver):
        ready([])
        raise WorkerStoppedError

    async def sleep(seconds):
        pauses.append(seconds)
        if len(pauses) == 9:
            raise EOFError

    monkeypatch.setattr(Worker, "run", crash)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    with pytest.raises(EOFError):
        run(Pool(load_settings(None)).run())
    assert pauses == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]


def test_a_request_ends_at_its_deadline():
    async def wait():
        pool, sent = connected(request_timeout=0.01)
        ticket = pool.submit(REQUEST, "")
        with pytest.raises(RequestError) as raised:
            await ticket.receive()
        assert raised.value.status == 504 and sent[-1] == (ticket.key, "cancel")

    run(wait())
