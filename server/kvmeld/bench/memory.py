"""A server's resident memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_INTERVAL_SECONDS = 0.1


def resident(pid: int) -> int:
    return _resident(_family(pid))


def _family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def _resident(family: list[psutil.Process]) -> int:
    return sum(each.memory_info().rss for each in family)


@contextmanager
def watch_memory(pid: int) -> Iterator[list[int]]:
    """Yields a list that fills with samples, in bytes, of a process and its descendants."""
    family = _family(pid)
    samples, over = list[int](), threading.Event()

    def watch() -> None:
        while True:
            last = over.is_set()
            samples.append(_resident(family))
            if last:
                return
            over.wait(_INTERVAL_SECONDS)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        over.set()
        watcher.join()
