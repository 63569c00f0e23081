"""Progress with the time remaining: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from datetime import timedelta

from rich.markup import escape
from rich.progress import Progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class Meter:
    """Follows one task at a time."""

    def __init__(self, bars: Progress) -> None:
        self._bars = bars

    def begin(self, title: str, total: int, done: int = 0) -> None:
        self._title, self._total, self._done, self._done_before = title, total, done, done
        self._task = self._bars.add_task(escape(title), total=total, completed=done)
        self._began = self._logged = time.monotonic()

    def advance(self, amount: int, note: str = "") -> None:
        self._done += amount
        text, now = ": ".join(filter(None, [self._title, note])), time.monotonic()
        self._bars.update(self._task, advance=amount, description=escape(text))
        if not self._bars.console.is_terminal and now - self._logged > _SECONDS_BETWEEN_LINES:
            pace = (now - self._began) / max(self._done - self._done_before, 1)
            left = timedelta(seconds=round(pace * (self._total - self._done)))
            log.info("%s (%d of %d, %s left)", text, self._done, self._total, left)
            self._logged = now
