"""The routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvmeld.api.metrics import Metrics
from kvmeld.api.responses import Completion, Json, error_body
from kvmeld.events import Accepted, Delta, Done, RequestError
from kvmeld.request import ChatRequest
from kvmeld.workers.handle import Worker
from kvmeld_adapters.errors import explain

MOST_BODY_BYTES = 8 * 2**20


def create_app(worker: Worker, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    metrics, created = Metrics(), int(time.time())
    watchers: set[asyncio.Task[None]] = set()

    async def authorize(http: Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        given = key.encode("latin-1") if scheme.lower() == "bearer" else b""
        if api_key and not secrets.compare_digest(given, api_key.encode()):
            raise RequestError("send the API key as a bearer token", None, "invalid_api_key", 401)

    async def release_when_gone(http: Request, key: int) -> None:
        """ASGI reports a disconnect when the client hangs up, or else once the response is sent."""
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            worker.release(key)

    async def events(key: int, model: str) -> AsyncIterator[Delta | Done]:
        while isinstance(event := await worker.receive(key), Delta):
            yield event
        assert isinstance(event, Done)
        metrics.record(model, event)
        yield event

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])

    @v1.post("/collaborate")
    @v1.post("/chat/completions")
    async def collaborate(http: Request) -> Response:
        request = await _read_request(http)
        key = worker.submit(request)
        watchers.add(watcher := asyncio.create_task(release_when_gone(http, key)))
        watcher.add_done_callback(watchers.discard)
        accepted = await worker.receive(key)
        assert isinstance(accepted, Accepted)
        completion, answer = Completion(request, accepted.model), events(key, accepted.model)
        if not request.stream:
            return JSONResponse(await completion.whole(answer))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(completion.stream(answer), 200, headers, "text/event-stream")

    @v1.get("/models")
    async def models() -> Json:
        worker.require_ready()
        common = {"object": "model", "created": created, "owned_by": "kvmeld"}
        data = [{"id": model.name} | common | model._asdict() for model in worker.models]
        return {"object": "list", "data": data}

    @app.get("/health")
    async def health() -> Json:
        worker.require_ready()
        return {"status": "ok"}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(await worker.load()), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestError)
    async def refuse(http: Request, error: RequestError) -> Response:
        headers = {"Retry-After": "1"} if error.status in (429, 503) else None
        return JSONResponse(error_body(error), error.status, headers)

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        body = error_body(RequestError(error.detail, status=error.status_code))
        return JSONResponse(body, error.status_code, error.headers)

    app.include_router(v1)
    return app


async def _read_request(http: Request) -> ChatRequest:
    body = bytearray()
    try:
        async for chunk in http.stream():
            body += chunk
            if len(body) > MOST_BODY_BYTES:
                raise RequestError(f"the body is over the limit of {MOST_BODY_BYTES} bytes")
        return ChatRequest.model_validate_json(body.decode("utf-8-sig"))
    except (ClientDisconnect, UnicodeError) as error:
        raise RequestError("the body must be complete JSON in UTF-8") from error
    except ValidationError as error:
        message = explain(error).replace("Extra inputs are not permitted", "not supported")
        raise RequestError(message, ".".join(map(str, error.errors()[0]["loc"])) or None) from error
