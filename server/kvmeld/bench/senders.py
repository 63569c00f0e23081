"""Ways to have a request answered, each of which tells when its tokens came."""

import asyncio
import json
import re
import socket
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, LifoQueue
from typing import NamedTuple
from urllib.parse import urlsplit

from kvmeld.bench.plain import Plain
from kvmeld.bench.workloads import Json
from kvmeld.events import Delta, Done, Event
from kvmeld.methods.service import Service
from kvmeld.request import ChatRequest
from kvmeld_adapters.errors import InputError

_MOST_STREAMS = 4096
_ENDINGS = b"\r\n0\r\n\r\n", b"}}"  # of a stream, and of a refusal
_REUSE_SECONDS = 2  # the server closes a connection that is idle for 5


class Timing(NamedTuple):
    """Moments are by `time.perf_counter`."""

    start: float
    tokens: list[float]  # the answer's
    end: float
    draft_tokens: int
    stages: dict[str, float] = {}  # seconds, as a server reports them

    @property
    def first_token(self) -> float:
        return self.tokens[0] - self.start

    @property
    def total(self) -> float:
        return self.end - self.start


Send = Callable[[Json], Awaitable[Timing]]


def over_http(url: str) -> Send:
    """The client shares the server's cores, so it is a bare socket, parsed only at the end."""
    threads, idle = ThreadPoolExecutor(_MOST_STREAMS), LifoQueue[tuple[float, socket.socket]]()
    address = urlsplit(url)

    def connect() -> socket.socket:
        with suppress(Empty):
            since, connection = idle.get_nowait()
            if time.perf_counter() - since < _REUSE_SECONDS:
                return connection
            connection.close()
        return socket.create_connection((address.hostname, address.port or 80))

    def stream(body: Json) -> Timing:
        text = json.dumps(body | {"stream": True, "return_token_ids": True})
        head = f"POST /v1/collaborate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}"
        request, connection, data, arrivals = (
            f"{head}\r\n\r\n{text}".encode(),
            connect(),
            bytearray(),
            [],
        )
        start = time.perf_counter()
        connection.sendall(request)
        while not data.endswith(_ENDINGS):
            if not (more := connection.recv(65_536)):
                raise InputError("the server closed the connection")
            data += more
            arrivals.append((len(data), time.perf_counter()))
        idle.put((time.perf_counter(), connection))
        chunks = [
            (arrivals[bisect_left(arrivals, (match.end(),))][1], json.loads(match[0]))
            for match in re.finditer(rb"{.*}", data)
        ]
        end, last = chunks[-1]
        if "error" in last:
            raise InputError(f"the server answered: {last['error']['message']}")
        tokens = [at for at, chunk in chunks for _ in chunk["choices"][0]["token_ids"]]
        report = last["collaboration"]
        stages = {stage: ms / 1000 for stage, ms in report["timings_ms"].items()}
        return Timing(start, tokens, end, report["draft_tokens"], stages)

    return lambda body: asyncio.get_running_loop().run_in_executor(threads, stream, body)


def in_process(service: Service) -> Send:
    async def send(body: Json) -> Timing:
        events: list[tuple[float, Event]] = []
        start, request = time.perf_counter(), ChatRequest.model_validate(body)
        await service.answer(request, lambda event: events.append((time.perf_counter(), event)))
        end, done = events[-1]
        assert isinstance(done, Done)
        tokens = [at for at, event in events if isinstance(event, Delta)]
        return Timing(start, tokens, end, len(done.draft_ids), done.seconds)

    return send


def to_plain(plain: Plain) -> Send:
    async def send(body: Json) -> Timing:
        start, answer = time.perf_counter(), plain.answer(ChatRequest.model_validate(body))
        return Timing(start, answer.moments, time.perf_counter(), len(answer.draft))

    return send
