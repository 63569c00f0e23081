"""The blocking client and the asynchronous one."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from itertools import count
from typing import Any, Self, Unpack

import httpx

from kvmeld_client import wire
from kvmeld_client.types import Chunk, Completion, Messages, Model, Options


class _Base:
    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | None = None,
        retries: int = 3,
        timeout: float = 660,
    ) -> None:
        url = base_url or os.environ.get("KVMELD_URL") or "http://127.0.0.1:8000"
        key = api_key or os.environ.get("KVMELD_API_KEY")
        self._retries = max(retries, 0)
        self._open(
            base_url=f"{url.rstrip('/').removesuffix('/v1')}/v1",
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=10),
            limits=httpx.Limits(max_connections=None),  # the server does the queueing
        )

    def _open(self, **settings: Any) -> None:
        raise NotImplementedError


class Client(_Base):
    def _open(self, **settings: Any) -> None:
        self._http = httpx.Client(**settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def models(self) -> list[Model]:
        return [Model.model_validate(model) for model in self._send("models").json()["data"]]

    def collaborate(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        response = self._send("collaborate", wire.body(messages, options, stream=False))
        return Completion.model_validate_json(response.content)

    def stream(self, messages: Messages, **options: Unpack[Options]) -> Iterator[Chunk]:
        """Closing the iterator cancels the request."""
        response = self._send("collaborate", wire.body(messages, options, stream=True), True)
        with wire.connection_errors(), closing(response):
            for line in response.iter_lines():
                if line == wire.END:
                    return
                yield from wire.chunks(line)
        raise wire.cut_short()

    def _send(self, path: str, body: Any = None, stream: bool = False) -> httpx.Response:
        request = self._http.build_request("POST" if body else "GET", path, json=body)
        with wire.connection_errors():
            for attempt in count():
                try:
                    if (response := self._http.send(request, stream=stream)).is_success:
                        break
                    response.read()
                    time.sleep(wire.pause(response, attempt, self._retries))
                except httpx.TransportError as error:
                    time.sleep(wire.pause(error, attempt, self._retries))
        return response


class AsyncClient(_Base):
    def _open(self, **settings: Any) -> None:
        self._http = httpx.AsyncClient(**settings)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def models(self) -> list[Model]:
        response = await self._send("models")
        return [Model.model_validate(model) for model in response.json()["data"]]

    async def collaborate(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        response = await self._send("collaborate", wire.body(messages, options, stream=False))
        return Completion.model_validate_json(response.content)

    async def stream(self, messages: Messages, **options: Unpack[Options]) -> AsyncIterator[Chunk]:
        """Closing the iterator cancels the request."""
        response = await self._send("collaborate", wire.body(messages, options, stream=True), True)
        with wire.connection_errors():
            async with aclosing(response):
                async for line in response.aiter_lines():
                    if line == wire.END:
                        return
                    for chunk in wire.chunks(line):
                        yield chunk
        raise wire.cut_short()

    async def _send(self, path: str, body: Any = None, stream: bool = False) -> httpx.Response:
        request = self._http.build_request("POST" if body else "GET", path, json=body)
        with wire.connection_errors():
            for attempt in count():
                try:
                    if (response := await self._http.send(request, stream=stream)).is_success:
                        break
                    await response.aread()
                    await asyncio.sleep(wire.pause(response, attempt, self._retries))
                except httpx.TransportError as error:
                    await asyncio.sleep(wire.pause(error, attempt, self._retries))
        return response
