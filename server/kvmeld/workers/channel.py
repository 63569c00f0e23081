"""Messages between the HTTP process and a worker, over a socket pair that only they hold."""

import asyncio
import pickle
import socket
from collections.abc import AsyncIterator
from typing import Any, Self


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, *message: Any) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(4) + data)

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Every message until the other side closes."""
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                yield pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return

    def abort(self) -> None:
        """Close without waiting for the other side to read."""
        self._writer.transport.abort()

    async def close(self) -> None:
        self._writer.close()
        await asyncio.gather(self._writer.wait_closed(), return_exceptions=True)
