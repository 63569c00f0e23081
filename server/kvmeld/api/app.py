"""The routes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from kvmeld.api import schemas
from kvmeld.api.asgi import EventStream, JsonParts, Shortcut, refusal
from kvmeld.api.intake import authorize, read_request
from kvmeld.api.metrics import Metrics
from kvmeld.api.origins import OriginGuard
from kvmeld.api.record import Record
from kvmeld.api.responses import Completion, Json
from kvmeld.events import Accepted, RequestError
from kvmeld.settings import Settings
from kvmeld.workers.pool import Pool, Ticket

_CHAT_PATHS = "/v1/collaborate", "/v1/chat/completions"
_PLAYGROUND = Path(__file__).parent / "playground"
_OWN_FILES_ONLY = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"
}
_LAST_WORDS_SECONDS = 5  # past the deadline, for a stream's error to be read

Lifespan = Callable[[FastAPI], AbstractAsyncContextManager[None]]


async def _end_when_gone(http: Request, pool: Pool, ticket: Ticket) -> None:
    """ASGI reports a disconnect when the client hangs up, or else once the response is sent."""
    try:
        while (await http.receive())["type"] != "http.disconnect":
            pass
    finally:
        pool.end(ticket, RequestError("the client hung up", None, "cancelled", 499))


def create_app(pool: Pool, settings: Settings, lifespan: Lifespan | None = None) -> FastAPI:
    app = FastAPI(
        title="kvmeld",
        version=version("kvmeld"),
        summary="Two frozen language models answer together by passing KV states instead of text.",
        redoc_url=None,
        lifespan=lifespan,
    )
    metrics, created = Metrics(), int(time.time())
    patience = settings.request_timeout + _LAST_WORDS_SECONDS
    watchers: set[asyncio.Task[None]] = set()
    bearer = [Security(HTTPBearer(auto_error=False))] if settings.api_key else []  # for the docs
    chat: Json = {"responses": schemas.errors(), "openapi_extra": schemas.COLLABORATE}
    chat["dependencies"] = bearer

    @app.post(_CHAT_PATHS[0], **chat)
    @app.post(_CHAT_PATHS[1], **chat)
    async def collaborate(http: Request) -> Response:
        """OpenAI's chat completion, answered by two models together. Both paths are the same."""
        record = Record(http.headers, metrics, settings.otlp_endpoint)
        headers = {"X-Request-Id": record.id}
        try:
            scope = authorize(http, settings)
            ticket = pool.submit(await read_request(http, settings), scope)
            record.follow(ticket, pool.models)
            watchers.add(watcher := asyncio.create_task(_end_when_gone(http, pool, ticket)))
            watcher.add_done_callback(watchers.discard)
            accepted = await ticket.receive()
            assert isinstance(accepted, Accepted)
            completion = Completion(ticket, record.id, accepted.model)
            if not ticket.request.stream:
                return JsonParts(await completion.whole(), patience, headers)
        except RequestError as error:
            record.see(error)
            return refusal(error, headers)
        return EventStream(completion.stream(), patience, headers)

    @app.get("/v1/models", dependencies=bearer, responses=schemas.errors(401, 503))
    async def models(http: Request) -> schemas.ModelList:
        """What requests may give as their `model`."""
        authorize(http, settings)
        pool.ready()
        listed = [model._asdict() | {"created": created} for model in pool.models]
        return schemas.ModelList(data=[schemas.ServedModel(id=m.pop("name"), **m) for m in listed])

    @app.get("/health", responses=schemas.errors(503))
    async def health() -> dict[str, str]:
        """200 while at least one worker can serve requests."""
        pool.ready()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def scrape() -> Response:
        """Prometheus's text format."""
        return Response(await metrics.render(pool), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return FileResponse(_PLAYGROUND / "index.html", headers=_OWN_FILES_ONLY)

    @app.exception_handler(RequestError)
    async def refuse(http: Request, error: RequestError) -> Response:
        return refusal(error)

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        return refusal(
            RequestError(error.detail, status=error.status_code), {**(error.headers or {})}
        )

    app.mount("/playground", StaticFiles(directory=_PLAYGROUND))
    app.add_middleware(Shortcut, _CHAT_PATHS, collaborate)
    if settings.cors_origin:
        allowed: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=settings.cors_origin, **allowed)
    if not settings.api_key:  # another site's page does not know a key
        app.add_middleware(OriginGuard, settings)
    schemas.add_components(app.openapi())  # which FastAPI keeps
    return app
