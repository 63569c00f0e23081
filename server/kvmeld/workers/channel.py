"""Messages between the HTTP process and a worker, over a socket pair that only they hold."""

import asyncio
import pickle
import socket
from collections.abc import AsyncIterator
from typing import Any, Self


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._unsent: list[tuple[Any, ...]] = []

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, *message: Any) -> None:
        """The messages of one turn of the loop, such as a step's tokens, go in one write."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(message)

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Every message until the other side closes."""
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                for message in pickle.loads(await self._reader.readexactly(size)):
                    yield message
        except (asyncio.IncompleteReadError, ConnectionError):
            return

    def abort(self) -> None:
        """Close without waiting for the other side to read."""
        self._writer.transport.abort()

    async def close(self) -> None:
        self._flush()
        self._writer.close()
        await asyncio.gather(self._writer.wait_closed(), return_exceptions=True)

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if messages and not self._writer.is_closing():
            data = pickle.dumps(messages)
            self._writer.write(len(data).to_bytes(4) + data)
