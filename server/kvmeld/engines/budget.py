"""A counted resource, handed out in order of arrival, except that a small claim may go first."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Claim:
    amount: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    overtaken: int = 0  # the sum of the later claims that went first


class Budget:
    """Claims of up to `total` in all may overtake one that does not fit yet, so none starves."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self._waiting: list[_Claim] = []

    @asynccontextmanager
    async def hold(self, amount: int) -> AsyncIterator[None]:
        """Wait until `amount` is free, and keep it for the block. An amount of 0 never waits."""
        if amount > self.total:
            raise ValueError(f"{amount} can never fit in {self.total}")
        if not amount:
            yield
            return
        self._waiting.append(claim := _Claim(amount))
        self._grant()
        try:
            await claim.granted.wait()
            yield
        finally:
            if claim.granted.is_set():
                self.used -= amount
            else:
                self._waiting.remove(claim)
            self._grant()

    def _grant(self) -> None:
        blocked: list[_Claim] = []
        for claim in self._waiting:
            taken = max(self.used, blocked[0].overtaken) if blocked else self.used
            if taken + claim.amount > self.total:
                blocked.append(claim)
                continue
            self.used += claim.amount
            claim.granted.set()
            for earlier in blocked:
                earlier.overtaken += claim.amount
        self._waiting = blocked
