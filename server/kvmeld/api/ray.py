"""Replicas under Ray Serve. Each runs the same app, with its own workers.

Serve `kvmeld.api.ray:build`, whose arguments are the settings of `kvmeld serve`'s file.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from fastapi import FastAPI
from ray import serve

from kvmeld.api.app import create_app
from kvmeld.console import show_logs
from kvmeld.settings import Settings, load_settings
from kvmeld.workers.pool import Pool
from kvmeld_adapters.errors import InputError

_SPARE_REQUESTS = 16  # for /health and /metrics, and so that a full replica can answer 429


def _replica_app(settings: Settings) -> FastAPI:
    show_logs(settings.log_format)
    pool = Pool(settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        """Ray sends no request until this yields."""
        working = asyncio.create_task(pool.run())
        started = asyncio.create_task(pool.started.wait())
        try:
            await asyncio.wait([working, started], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
            yield
        finally:
            started.cancel()
            working.cancel()
            with suppress(asyncio.CancelledError):
                await working

    return create_app(pool, settings, lifespan)


def build(arguments: dict[str, Any]) -> Any:
    """`replica` holds Ray's own options. Keys may come from `KVMELD_API_KEY`, out of its sight."""
    replica = (arguments := dict(arguments)).pop("replica", {})
    given = arguments.get("api_key", [])
    if not all(isinstance(key, str) for key in (given if isinstance(given, list) else [given])):
        raise InputError("put api_key in quotes: Ray has read it as a number, which may change it")
    keys = os.environ.get("KVMELD_API_KEY", "").split()
    settings = load_settings(None, **({"api_key": keys} | arguments))
    if not (settings.api_key or settings.no_auth):  # Ray, not kvmeld, chooses the address
        raise InputError("under Ray Serve, give api_key or KVMELD_API_KEY, or else no_auth: true")

    @serve.deployment(
        name="kvmeld",
        # Ray's default of 5 would starve the batcher.
        max_ongoing_requests=(settings.max_running + settings.max_waiting) * settings.worker_count
        + _SPARE_REQUESTS,
        graceful_shutdown_timeout_s=settings.drain_timeout,
    )
    @serve.ingress(lambda: _replica_app(settings))
    class Replica:
        pass

    return Replica.options(**replica).bind()  # type: ignore[attr-defined]
