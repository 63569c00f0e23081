"""The HTTP process's side of one worker process, from its start to its end."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from kvmeld.events import Load, ModelInfo
from kvmeld.settings import Settings
from kvmeld.workers.channel import Channel
from kvmeld_adapters.errors import InputError

# Huge pages spare the TLB: a large model's weights stream from CPU memory much faster.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_CLOSING_SECONDS = 15
_EXITING_SECONDS = 5
_PING_SECONDS = 1.0


class WorkerStoppedError(RuntimeError):
    pass


class Worker:
    def __init__(self, settings: Settings, index: int) -> None:
        self._settings, self.index = settings, index
        self.channel: Channel | None = None  # only while it can serve requests
        self.keys: set[int] = set()  # of its requests
        self._load = Load(0, 0, 0.0)
        self._pings: dict[int, asyncio.Event] = {}
        self._ping_keys = count(-1, -1)
        self._silent_pings = 0

    async def run(
        self, ready: Callable[[list[ModelInfo]], None], deliver: Callable[[int, Any], None]
    ) -> None:
        """Start the process and relay its messages until cancelled. Raises if it ends first."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvmeld.workers.process", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=self._environment(),
                process_group=0,  # Ctrl-C reaches only the server, which drains first
            )
        channel, patience = await Channel.open(ours), 0.0
        try:
            stalled = await self._relay(channel, ready, deliver)
            if starting := self.channel is None:
                patience = _EXITING_SECONDS  # killing it now would hide its own exit status
        except asyncio.CancelledError:
            patience = _CLOSING_SECONDS if self.channel and self._silent_pings < 2 else 0
            raise
        finally:
            self.channel, self._load = None, Load(0, 0, 0.0)
            channel.abort()
            await asyncio.to_thread(_stop, process, patience)
        how = "stalled" if stalled else _describe_exit(process.returncode, starting)
        raise WorkerStoppedError(f"worker {self.index} {how}")

    async def load(self) -> Load:
        """What it reports now or, if it is too busy to answer, what it last reported."""
        if self.channel:
            key = next(self._ping_keys)
            self._pings[key] = asyncio.Event()
            self.channel.send(key, "load")
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._pings[key].wait(), _PING_SECONDS)
            finally:
                del self._pings[key]
        return self._load

    def _environment(self) -> dict[str, str]:
        tunables = ":".join(filter(None, [_HUGE_PAGES, os.environ.get("GLIBC_TUNABLES")]))
        shared = {}
        if (workers := self._settings.worker_count) > 1:  # threads that share a core spin in vain
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            shared["OMP_NUM_THREADS"] = str(max(cores // workers, 1))
        if self._settings.log_format == "json":
            shared["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        return shared | dict(os.environ) | {"GLIBC_TUNABLES": tunables}

    async def _relay(
        self,
        channel: Channel,
        ready: Callable[[list[ModelInfo]], None],
        deliver: Callable[[int, Any], None],
    ) -> bool:
        """Return when the worker ends, and say whether that was by stalling."""
        channel.send(self._settings, self.index)
        messages = aiter(channel)
        (reply,) = await anext(messages, [None])
        if isinstance(reply, InputError | WorkerStoppedError):
            raise reply
        if reply is None:
            return False
        self.channel, self._silent_pings = channel, 0
        ready(reply)
        watchdog = asyncio.create_task(self._watch(channel))
        try:
            async for key, message in messages:
                self._silent_pings = 0
                if not isinstance(message, Load):
                    if key in self.keys:
                        deliver(key, message)
                    continue
                self._load = message
                if key in self._pings:
                    self._pings[key].set()
            return watchdog.done()
        finally:
            watchdog.cancel()

    async def _watch(self, channel: Channel) -> None:
        """It counts pings, not seconds, so that a pause of this process blames no worker."""
        while self._silent_pings * _PING_SECONDS < self._settings.stall_timeout:
            self._silent_pings += 1
            channel.send(next(self._ping_keys), "load")
            await asyncio.sleep(_PING_SECONDS)
        channel.abort()


def _describe_exit(status: int, starting: bool) -> str:
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    if not starting:
        return how
    hint = ", which usually means that the machine ran out of memory"
    return f"{how} during start-up{hint if status == -signal.SIGKILL else ''}"


def _stop(process: subprocess.Popen[bytes], patience: float) -> None:
    """Let the worker close its engine, then end whatever is left of its process group."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(patience)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
