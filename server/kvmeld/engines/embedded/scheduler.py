"""Decides which tokens one model computes next, and who holds its pages. It touches no tensor.

There are no prefill and decode phases: each sequence's computed tokens catch up with its tokens.
"""

import sys
import time
from collections import deque
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from kvmeld.engines.embedded.pages import Pages
from kvmeld.engines.interface import Finish, Job
from kvmeld.engines.prefixes import next_key
from kvmeld_kernels.side import Pace

STEP_GUESSES = 32  # the most that one step checks, beyond its tokens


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
        self.copy: tuple[int, int] | None = None  # a cached page that begins as one of its own does
        self.side_length = job.side.kv.shape[2] if job.side else 0
        self.pace = job.side.pace if job.side else Pace()
        self.waiting_since = time.perf_counter()
        self.queued, self.cached = 0.0, 0  # for the next output
        # KV that was resumed, moved or computed under a side memory is this job's alone.
        moved = self.positions[-1] != len(job.ids) - 1
        unread = self.pace.first_reader if job.side else job.most_tokens
        private = job.resume is not None or moved
        self.shared_end = 0 if private else unread  # tokens that the prefix cache may hold
        self.guesses = 0  # how many of `tokens` are, during a step
        self.guessed = self.accepted = 0  # in all
        self._keys = [repr((job.scope, job.depth)).encode()]

    def key(self, page: int, size: int) -> bytes:
        """Names the KV of a full page, by every token up to its end."""
        for start in range((len(self._keys) - 1) * size, page * size + 1, size):
            self._keys.append(next_key(self._keys[-1], self.tokens[start : start + size]))
        return self._keys[page + 1]

    def append(self, token: int) -> None:
        assert self.job.sampling
        self.tokens.append(token)
        self.positions.append(self.positions[-1] + 1)
        self.finish = self.job.sampling.finish(token, len(self.tokens) - len(self.job.ids))

    def take_back_guesses(self) -> list[int]:
        end, self.guesses = len(self.tokens) - self.guesses, 0
        guesses = self.tokens[end:]
        del self.tokens[end:], self.positions[end:]
        return guesses

    def rewind(self, tokens: list[int]) -> None:
        """Become `tokens`, keeping the KV of the part that agrees. Its prompt is not changed."""
        known = min(self.computed, len(tokens) - 1)
        differing = (i for i in range(len(self.job.ids), known) if self.tokens[i] != tokens[i])
        self.computed = next(differing, known)
        self.tokens, self.positions = tokens[:], list(range(len(tokens)))


class Chunk(NamedTuple):
    """Tokens `start` to `end` of a sequence, to be computed in this step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def sampled(self) -> range:
        """The tokens after which another is sampled: the sequence's last, and any guesses."""
        last = len(self.sequence.tokens) - self.sequence.guesses - 1
        return range(self.end if self.sequence.finish else max(last, self.start), self.end)


class Scheduler:
    def __init__(
        self, pages: Pages, page_size: int, step_tokens: int, max_running: int = 64
    ) -> None:
        self.pages, self.page_size, self.step_tokens = pages, page_size, step_tokens
        self.max_running = max_running
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._shortest_first = False

    def schedule(self) -> tuple[list[Sequence], list[Chunk]]:
        """Return the sequences whose pages are new, and the chunks of the next step."""
        self._grow()
        admitted = []
        while (
            self.waiting and len(self.running) < self.max_running and self._admit(self.waiting[0])
        ):
            admitted.append(self.waiting.popleft())
        # Decoding comes first, so a long prompt delays other streams by one chunk at most.
        # The oldest prompt and the shortest take turns, so a short one never waits for a long one.
        self._shortest_first = not self._shortest_first
        cap = sys.maxsize if self._shortest_first else 2
        decoding_first = sorted(self.running, key=lambda s: min(len(s.tokens) - s.computed, cap))
        chunks, room = [], self.step_tokens
        for sequence in decoding_first:
            if room:
                self._catch_up(sequence)
            if count := min(room, len(sequence.tokens) - sequence.computed):
                chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
                room -= count
        return admitted, chunks

    def advance(self, chunk: Chunk) -> None:
        """Note that a chunk has been computed, and offer the pages that it filled to others."""
        sequence, size = chunk.sequence, self.page_size
        sequence.computed = chunk.end
        for index in range(chunk.start // size, min(chunk.end, sequence.shared_end) // size):
            key, previous = sequence.key(index, size), sequence.key(index - 1, size)
            tokens = sequence.tokens[index * size : (index + 1) * size]
            self.pages.publish(key, sequence.pages[index], previous, tokens)

    def extend(self, chunk: Chunk, guesses: list[int]) -> Chunk:
        """Add guesses to a chunk that samples, if pages for them are free."""
        sequence = chunk.sequence
        # A guess at the last token saves a step only if that token needs its KV.
        guesses = guesses[: sequence.job.most_tokens - chunk.end - (not sequence.job.capture)]
        if not guesses or not chunk.sampled:
            return chunk
        end = chunk.end + len(guesses)
        if (lacking := self.pages_for(end) - len(sequence.pages)) > self.pages.free:
            return chunk
        sequence.pages += [self.pages.take() for _ in range(lacking)]
        sequence.tokens += guesses
        sequence.positions += range(chunk.end, end)
        sequence.guesses = len(guesses)
        return chunk._replace(end=end)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, in whatever state, and take back its pages."""
        for line in (self.running, self.waiting):
            if sequence in line:
                line.remove(sequence)
        self.pages.release(sequence.pages + sequence.side_pages)
        sequence.pages, sequence.side_pages = [], []

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _known_pages(self, sequence: Sequence, start: int) -> list[int]:
        """Hold the cached pages that continue from page `start`, short of the last token's."""
        size, known = self.page_size, []
        for index in range(start, min(len(sequence.tokens) - 1, sequence.shared_end) // size):
            if (page := self.pages.share(sequence.key(index, size))) is None:
                break
            known.append(page)
        if len(sequence.tokens) == len(sequence.job.ids) and known:
            sequence.cached = (start + len(known)) * size
        return known

    def _borrow(self, sequence: Sequence) -> None:
        """A shared prefix seldom ends with a page: take its last tokens by copying one."""
        start, sequence.copy = sequence.computed, None
        own = sequence.tokens[start : min(len(sequence.tokens) - 1, sequence.shared_end)]
        if not own:
            return
        index = start // self.page_size
        page, theirs = self.pages.after(sequence.key(index - 1, self.page_size))
        if count := len(list(takewhile(bool, map(eq, own, theirs)))):
            sequence.copy, sequence.computed = (page, sequence.pages[index]), start + count
            if len(sequence.tokens) == len(sequence.job.ids):
                sequence.cached = sequence.computed

    def _catch_up(self, sequence: Sequence) -> None:
        """Skip what others have computed meanwhile: prompts that arrive together share too."""
        start = sequence.computed // self.page_size
        if known := self._known_pages(sequence, start):
            end = start + len(known)
            self.pages.release(sequence.pages[start:end])
            sequence.pages[start:end], sequence.computed = known, end * self.page_size

    def _grow(self) -> None:
        """Give each running sequence room for its newest tokens. The youngest make way."""
        for sequence in self.running:  # which shrinks from its end as we go
            while 0 < len(sequence.pages) < self.pages_for(len(sequence.tokens)):
                if self.pages.free:
                    sequence.pages.append(self.pages.take())
                else:
                    self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.preemptions += 1
        sequence.waiting_since = time.perf_counter()
        self.waiting.appendleft(sequence)

    def _admit(self, sequence: Sequence) -> bool:
        own, side = self.pages_for(len(sequence.tokens)), self.pages_for(sequence.side_length)
        if own + side + len(self.running) > self.pages.free:  # leave each runner a page to grow
            return False
        known = self._known_pages(sequence, 0)  # first, or taking pages could evict these
        sequence.pages = known + [self.pages.take() for _ in range(own - len(known))]
        sequence.side_pages = [self.pages.take() for _ in range(side)]
        resume = sequence.job.resume
        sequence.computed = len(known) * self.page_size if resume is None else resume.shape[2]
        self._borrow(sequence)
        sequence.queued += time.perf_counter() - sequence.waiting_since
        self.running.append(sequence)
        return True
