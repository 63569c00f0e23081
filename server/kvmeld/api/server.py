"""Runs the HTTP server and its worker until either stops."""

import asyncio
import gc
import ipaddress
import json
import math
import shlex
import signal
import socket
from contextlib import suppress

import uvicorn
import uvloop

from kvmeld.api.app import create_app
from kvmeld.api.protocol import HeaderLimits
from kvmeld.api.tracing import tracer
from kvmeld.console import show_logs
from kvmeld.events import ModelInfo
from kvmeld.settings import Settings
from kvmeld.workers.pool import Pool
from kvmeld_adapters.errors import InputError

_LAST_WORDS_SECONDS = 5


def serve(settings: Settings) -> None:
    show_logs(settings.log_format)
    if settings.otlp_endpoint:
        tracer(settings.otlp_endpoint)
    # uvicorn drains, then raises the signal again, which must not pre-empt stopping the worker.
    with _listen(settings) as listener, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, lambda *_: None)
        uvloop.run(_run(settings, listener))


def _listen(settings: Settings) -> socket.socket:
    """Bind before loading anything, so that a bad address fails at once."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda option: option[0])  # IPv4 first
        public = not ipaddress.ip_address(address[0]).is_loopback
        if public and not (settings.api_key or settings.no_auth):
            raise InputError(f"others can reach {settings.host}: give --api-key, or --no-auth")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {settings.host}:{settings.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # tokens are small writes
    return listener


class _Server(uvicorn.Server):
    def __init__(self, pool: Pool, settings: Settings) -> None:
        patience = math.ceil(settings.drain_timeout) + _LAST_WORDS_SECONDS
        app = create_app(pool, settings)
        super().__init__(
            uvicorn.Config(
                app,
                http=HeaderLimits,
                ws="none",
                log_level="warning",
                access_log=False,
                timeout_graceful_shutdown=patience,
            )
        )
        self._pool, self._drain_seconds = pool, settings.drain_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop listening, let requests finish, and tell those that cannot why."""
        asyncio.get_running_loop().call_later(self._drain_seconds, self._pool.end_all)
        await super().shutdown(sockets)


async def _run(settings: Settings, listener: socket.socket) -> None:
    pool = Pool(settings)
    server = _Server(pool, settings)

    async def announce() -> None:
        await pool.started.wait()
        gc.freeze()  # a large request starts full collections, which would stall every stream
        print(_invitation(listener, pool.models[0], bool(settings.api_key)), flush=True)

    working, announcing = asyncio.create_task(pool.run()), asyncio.create_task(announce())
    working.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        announcing.cancel()
        working.cancel()
        with suppress(asyncio.CancelledError):
            await working


def _invitation(listener: socket.socket, model: ModelInfo, keyed: bool) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    question = "Where is the parcel?" if "draft_kv" in model.methods else "Why is the sky blue?"
    body = {"model": model.name, "messages": [{"role": "user", "content": question}]}
    if "draft_kv" in model.methods:
        told = f"The parcel is in locker nine. {question}"
        body["sharer_messages"] = [{"role": "user", "content": told}]
    parts = [
        f"curl {shlex.quote(f'{url}/v1/collaborate')} -H 'Content-Type: application/json'",
        *(['-H "Authorization: Bearer $KVMELD_API_KEY"'] if keyed else []),
        f"-d {shlex.quote(json.dumps(body | {'max_tokens': 64}))}",
    ]
    return f"\nReady on {url}. Try it in a browser, or:\n\n" + " \\\n  ".join(parts) + "\n"
