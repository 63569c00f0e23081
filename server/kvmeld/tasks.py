"""Running coroutines together."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any


async def all_or_first_error(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first error cancels the others, and is raised as itself."""
    first, *others = coroutines
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in others:
                group.create_task(coroutine)
            await first
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
