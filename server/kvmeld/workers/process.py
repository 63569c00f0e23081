"""The worker's main program.

It is sent settings, and answers with its models or the error that stopped its start-up. From then
on it is sent (key, request, scope), (key, "cancel") or (key, "load"), and answers (key, event) or
(key, load).
"""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from functools import partial
from typing import TYPE_CHECKING

import uvloop

from kvmeld.console import show_logs
from kvmeld.environment import bound_kernel_caches
from kvmeld.events import RequestError
from kvmeld.request import ChatRequest
from kvmeld.workers.channel import Channel
from kvmeld.workers.handle import WorkerStoppedError
from kvmeld_adapters.errors import InputError, describe

if TYPE_CHECKING:
    from kvmeld.methods.service import Service

log = logging.getLogger("kvmeld.worker")


async def _serve(end: socket.socket) -> None:
    channel = await Channel.open(end)
    messages = aiter(channel)
    settings, index = await anext(messages)
    show_logs(settings.log_format)
    try:
        from kvmeld.workers.build import build_service  # here, so a broken install is reported too

        service = await build_service(settings, index)
    except InputError as error:
        channel.send(error)
        return await channel.close()
    except BaseException as error:  # a library may also exit, or panic in Rust
        log.exception("Worker %d could not start", index)
        channel.send(WorkerStoppedError(f"worker {index} could not start: {describe(error)}"))
        return await channel.close()
    gc.collect()
    gc.freeze()  # a full collection of PyTorch's objects would stall every stream
    channel.send(service.models())

    async def stop_on_failure() -> None:
        await service.engine.wait_for_failure(settings.stall_timeout)
        log.error("The engine has failed")
        os.killpg(0, signal.SIGKILL)

    watcher = asyncio.create_task(stop_on_failure())
    tasks: dict[int, asyncio.Task[None]] = {}
    async for key, message, *scope in messages:
        if message == "load":
            channel.send(key, service.load())
        elif message != "cancel":
            tasks[key] = asyncio.create_task(_answer(service, channel, key, message, *scope))
            tasks[key].add_done_callback(partial(tasks.pop, key))
        elif key in tasks:
            tasks[key].cancel()
    watcher.cancel()
    service.engine.close()
    gc.unfreeze()  # or Triton's bindings report their frozen objects as leaks


async def _answer(
    service: "Service", channel: Channel, key: int, request: ChatRequest, scope: str
) -> None:
    from kvmeld.methods.turn import Control  # it imports PyTorch, as `build_service` does

    try:
        await service.answer(request, partial(channel.send, key), Control(scope=scope))
    except RequestError as error:
        channel.send(key, error)
    except Exception as error:
        kind = type(error).__name__  # its message is left out: that could quote a prompt
        log.error(
            "A request raised %s at\n%s", kind, "".join(traceback.format_tb(error.__traceback__))
        )
        channel.send(key, RequestError(f"the worker raised {kind}", None, "internal_error", 500))


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes, however it ended
    os.killpg(0, signal.SIGKILL)  # with any processes that the engine started


if __name__ == "__main__":
    bound_kernel_caches()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
