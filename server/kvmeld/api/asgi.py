"""The chat routes' own ASGI, where the framework's would cost a request time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import suppress

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from kvmeld.api.responses import LAST_EVENT, error_body
from kvmeld.events import RequestError

Endpoint = Callable[[Request], Awaitable[Response]]

_PARTS_PER_WRITE = 256


def refusal(error: RequestError, headers: dict[str, str] | None = None) -> Response:
    retry = {"Retry-After": "1"} if error.status in (429, 503) else {}
    return JSONResponse(error_body(error), error.status, retry | (headers or {}))


class Shortcut:
    """Middleware that takes POSTs straight to their endpoint, which must need nothing injected."""

    def __init__(self, app: ASGIApp, paths: Collection[str], endpoint: Endpoint) -> None:
        self._app, self._paths, self._endpoint = app, paths, endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("method") == "POST" and scope["path"] in self._paths:
            app = await self._endpoint(Request(scope, receive))
        await app(scope, receive, send)


class JsonParts(Response):
    """A JSON body that may be too large to copy in one piece, as one with log-probabilities is."""

    def __init__(self, parts: list[bytes], seconds: float, headers: dict[str, str]) -> None:
        size = sum(map(len, parts))
        super().__init__(None, 200, headers | {"Content-Length": str(size)}, "application/json")
        self._parts, self._seconds = parts, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                for start in range(0, len(self._parts), _PARTS_PER_WRITE):
                    end = start + _PARTS_PER_WRITE
                    body, more = b"".join(self._parts[start:end]), end < len(self._parts)
                    await send({"type": "http.response.body", "body": body, "more_body": more})
                    await asyncio.sleep(0)


class EventStream(StreamingResponse):
    """Gives up on a client that stops reading. Its last event and its end share one write."""

    def __init__(self, events: AsyncIterator[str], seconds: float, headers: dict[str, str]) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, 200, headers | unbuffered, "text/event-stream")
        self._events, self._seconds = events, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                async for text in self._events:
                    body = {"body": text.encode(), "more_body": not text.endswith(LAST_EVENT)}
                    await send({"type": "http.response.body"} | body)
