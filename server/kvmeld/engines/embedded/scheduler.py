"""Decides which tokens one model computes next, and who holds its pages. It touches no tensor.

There are no prefill and decode phases: each sequence's computed tokens catch up with its tokens.
"""

import time
from collections import deque
from typing import NamedTuple

from kvmeld.engines.interface import Finish, Job

SCRATCH_PAGE = 0  # never handed out: padding rows write here


class Sequence:
    """A job's progress. Between steps, `computed < len(tokens)`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokens = list(job.ids)
        self.positions = list(job.positions or range(len(job.ids)))
        self.finish: Finish | None = None if job.sampling else "length"  # set: it samples no more
        self.computed = 0
        self.pages: list[int] = []
        self.side_pages: list[int] = []
        self.side_length = job.side.kv.shape[2] if job.side else 0
        self.waiting_since = time.perf_counter()
        self.queued = 0.0

    def append(self, token: int) -> None:
        assert self.job.sampling
        self.tokens.append(token)
        self.positions.append(self.positions[-1] + 1)
        self.finish = self.job.sampling.finish(token, len(self.tokens) - len(self.job.ids))


class Chunk(NamedTuple):
    """Tokens `start` to `end` of a sequence, to be computed in this step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return not self.sequence.finish and self.end == len(self.sequence.tokens)


class Scheduler:
    def __init__(self, pages: int, page_size: int, step_tokens: int, max_running: int = 64) -> None:
        self.total_pages, self.page_size, self.step_tokens = pages - 1, page_size, step_tokens
        self.max_running = max_running
        self.free = list(range(pages - 1, SCRATCH_PAGE, -1))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def schedule(self) -> tuple[list[Sequence], list[Chunk]]:
        """Return the sequences whose pages are new, and the chunks of the next step."""
        self._grow()
        admitted = []
        while (
            self.waiting and len(self.running) < self.max_running and self._admit(self.waiting[0])
        ):
            admitted.append(self.waiting.popleft())
        # Decoding comes first, so a long prompt delays other streams by one chunk at most.
        decoding_first = sorted(self.running, key=lambda s: len(s.tokens) - s.computed > 1)
        chunks, room = [], self.step_tokens
        for sequence in decoding_first:
            if count := min(room, len(sequence.tokens) - sequence.computed):
                chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
                room -= count
        return admitted, chunks

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, in whatever state, and take back its pages."""
        for line in (self.running, self.waiting):
            if sequence in line:
                line.remove(sequence)
        self.free += reversed(sequence.pages + sequence.side_pages)
        sequence.pages, sequence.side_pages = [], []

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _grow(self) -> None:
        """Give each running sequence room for its newest token. The youngest make way."""
        for sequence in self.running:  # which shrinks from its end as we go
            if len(sequence.pages) < self.pages_for(len(sequence.tokens)):
                if not self.free:
                    self._preempt(self.running[-1])
                if sequence.pages:
                    sequence.pages.append(self.free.pop())

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.preemptions += 1
        sequence.waiting_since = time.perf_counter()
        self.waiting.appendleft(sequence)

    def _admit(self, sequence: Sequence) -> bool:
        own, side = self.pages_for(len(sequence.tokens)), self.pages_for(sequence.side_length)
        if own + side + len(self.running) > len(self.free):  # leave each runner a page to grow
            return False
        sequence.pages = [self.free.pop() for _ in range(own)]
        sequence.side_pages = [self.free.pop() for _ in range(side)]
        resume = sequence.job.resume
        sequence.computed = 0 if resume is None else resume.shape[2]
        sequence.queued += time.perf_counter() - sequence.waiting_since
        self.running.append(sequence)
        return True
