"""A counted resource, handed out first come, first served."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Budget:
    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self._line: deque[asyncio.Event] = deque()

    @asynccontextmanager
    async def hold(self, amount: int) -> AsyncIterator[None]:
        """Wait until `amount` is free, and keep it for the block. An amount of 0 never waits."""
        if amount > self.total:
            raise ValueError(f"{amount} can never fit in {self.total}")
        if amount:
            await self._wait_for(amount)
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount
            self._wake_first()

    async def _wait_for(self, amount: int) -> None:
        changed = asyncio.Event()
        self._line.append(changed)
        try:
            while self._line[0] is not changed or self.used + amount > self.total:
                await changed.wait()
                changed.clear()
        finally:
            self._line.remove(changed)
            self._wake_first()

    def _wake_first(self) -> None:
        if self._line:
            self._line[0].set()
