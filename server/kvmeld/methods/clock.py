"""Where a request's time goes."""

import time

import torch

from kvmeld.events import STAGES, Span


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.spans: list[Span] = []
        self._start = self._lap = time.perf_counter()
        self._epoch = time.time() - self._start

    def lap(self, stage: str, queued: float = 0.0) -> None:
        """Count the time since the previous lap as `stage`, after its first `queued` seconds."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        now = time.perf_counter()
        began = min(self._lap + queued, now)
        for name, start, end in ("queue", self._lap, began), (stage, began, now):
            self.seconds[name] += end - start
            if self.spans and self.spans[-1].stage == name:
                self.spans[-1] = self.spans[-1]._replace(end=self._epoch + end)
            elif end > start:
                self.spans.append(Span(name, self._epoch + start, self._epoch + end))
        self.seconds["total"], self._lap = now - self._start, now
