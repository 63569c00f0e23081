"""The HTTP process's side of a worker."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import count
from typing import Any

from kvmeld.events import Accepted, Delta, Done, Load, ModelInfo, RequestError
from kvmeld.request import ChatRequest
from kvmeld.settings import Settings
from kvmeld.workers.channel import Channel
from kvmeld_adapters.errors import InputError

# Huge pages spare the TLB: a large model's weights stream from CPU memory much faster.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_CLOSING_SECONDS = 15


class WorkerStoppedError(RuntimeError):
    pass


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keys = count()
        self._inboxes: dict[int, asyncio.Queue[Any]] = {}
        self._channel: Channel | None = None  # only while requests can be served
        self.models: list[ModelInfo] = []
        self.started = asyncio.Event()

    async def run(self) -> None:
        """Start the process and relay its messages until cancelled. Raises if it ends first."""
        ours, theirs = socket.socketpair()
        tunables = ":".join(filter(None, [_HUGE_PAGES, os.environ.get("GLIBC_TUNABLES")]))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvmeld.workers.process", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"GLIBC_TUNABLES": tunables},
                process_group=0,  # Ctrl-C reaches only the server, which drains first
            )
        channel = await Channel.open(ours)
        try:
            await self._relay(channel)
        finally:
            self._channel = None
            for inbox in self._inboxes.values():
                inbox.put_nowait(RequestError("the worker stopped", status=503))
            await channel.close()
            _stop(process, _CLOSING_SECONDS if self.started.is_set() else 0)
        raise WorkerStoppedError(f"the worker stopped (exit status {process.returncode})")

    async def _relay(self, channel: Channel) -> None:
        channel.send(self._settings)
        messages = aiter(channel)
        (reply,) = await anext(messages, [None])
        if isinstance(reply, InputError):
            raise reply
        if reply:
            self.models, self._channel = reply, channel
            self.started.set()
        async for key, message in messages:
            if key in self._inboxes:
                self._inboxes[key].put_nowait(message)

    def require_ready(self) -> Channel:
        if self._channel is None:
            state = "has stopped" if self.started.is_set() else "is still loading its models"
            raise RequestError(f"the worker {state}", status=503)
        return self._channel

    def submit(self, request: ChatRequest | str) -> int:
        """Return the key for `receive`. It must be given to `release` in the end."""
        self.require_ready().send(key := next(self._keys), request)
        self._inboxes[key] = asyncio.Queue()
        return key

    async def receive(self, key: int) -> Accepted | Delta | Done | Load:
        inbox = self._inboxes.get(key)
        message = await inbox.get() if inbox else _cancelled()
        if isinstance(message, RequestError):
            raise message
        return message

    def release(self, key: int) -> None:
        """Forget a request, cancelling it if it is still running."""
        if inbox := self._inboxes.pop(key, None):
            inbox.put_nowait(_cancelled())
            if self._channel:
                self._channel.send(key, "cancel")

    async def load(self) -> Load:
        if self._channel is None:
            return Load(0, 0, 0.0)
        key = self.submit("load")
        try:
            load = await self.receive(key)
        finally:
            self.release(key)
        assert isinstance(load, Load)
        return load


def _stop(process: subprocess.Popen[bytes], patience: float) -> None:
    """Let the worker close its engine, then end whatever is left of its process group."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(patience)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def _cancelled() -> RequestError:
    return RequestError("the client hung up", status=499)
