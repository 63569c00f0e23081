"""One model's step: schedule, run, hand out the results."""

import asyncio
from collections.abc import Callable
from concurrent.futures import wait

from torch import Tensor

from kvmeld.engines.embedded.batch import Batch, build_batch
from kvmeld.engines.embedded.paged_model import PagedModel
from kvmeld.engines.embedded.scheduler import Chunk, Scheduler, Sequence
from kvmeld.engines.grammar import Constraint
from kvmeld.engines.interface import Job, Output
from kvmeld.engines.sampler import Row, sample

_MASK_WAIT_SECONDS = 0.02  # after this, a sequence whose mask is not ready skips the step
_FILL_TOKENS = 2048  # a step stops copying jobs' own KV into their pages once past this


class Runner:
    def __init__(self, model: PagedModel, scheduler: Scheduler) -> None:
        self.model, self.scheduler = model, scheduler
        self.forward: Callable[[Batch], Tensor] = model.forward
        self.outputs: dict[Sequence, asyncio.Queue[Output | Exception]] = {}
        self.guesses: dict[Sequence, list[int]] = {}  # to check in the next step
        self._constraints: dict[Sequence, Constraint] = {}
        self._unfilled: set[Sequence] = set()  # their pages still lack the KV that they bring

    def add(self, job: Job) -> Sequence:
        sequence = Sequence(job)
        if job.grammar:
            self._constraints[sequence] = Constraint(job.grammar)
        self.outputs[sequence] = asyncio.Queue()
        self.scheduler.waiting.append(sequence)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.outputs.pop(sequence, None)
        self._unfilled.discard(sequence)
        if constraint := self._constraints.pop(sequence, None):
            constraint.allowed.cancel()

    def step(self) -> bool:
        """False if it failed, for example by running out of memory. Its jobs get the error."""
        admitted, chunks = self.scheduler.schedule()
        guesses, self.guesses = self.guesses, {}
        model, filling = self.model, self._next_to_fill(admitted)
        chunks = [
            self.scheduler.extend(c, guesses.get(c.sequence, [])) for c in self._ready(chunks)
        ]
        chunks.sort(key=lambda chunk: chunk.end - chunk.start)  # as the CPU's kernels prefer
        try:
            for sequence in admitted:
                if sequence.copy:  # at once, since nothing keeps the cached page from eviction
                    model.copy_page(*sequence.copy)
            for sequence in filling:
                model.fill(sequence)
            if chunks:
                windows = {*model.decoder.windows}
                batch = build_batch(chunks, windows, model.page_size, model.side_layers)
                self._advance(chunks, self.forward(batch))
        except Exception as error:
            failed = {*admitted, *filling, *(chunk.sequence for chunk in chunks)}
            for sequence in failed & set(self.outputs):
                self.outputs[sequence].put_nowait(error)
                self.remove(sequence)
            return False
        return True

    def _next_to_fill(self, admitted: list[Sequence]) -> list[Sequence]:
        """Each of a request's `n` answers copies the same KV, so copies are spread over steps."""
        self._unfilled.update(admitted)
        filling, room = [], _FILL_TOKENS
        for sequence in filter(self._unfilled.__contains__, self.scheduler.running):
            resume = sequence.job.resume
            size = sequence.side_length + (0 if resume is None else resume.shape[2])
            if room > 0 or not size:
                filling.append(sequence)
                room -= size
        self._unfilled.difference_update(filling)
        return filling

    def _ready(self, chunks: list[Chunk]) -> list[Chunk]:
        """The chunks that can run now. The scheduler offers the others again."""
        chunks = [chunk for chunk in chunks if chunk.sequence not in self._unfilled]
        masks = {
            chunk.sequence: self._constraints[chunk.sequence].allowed
            for chunk in chunks
            if chunk.sequence in self._constraints and chunk.sampled
        }
        late = wait(masks.values(), _MASK_WAIT_SECONDS).not_done if masks else ()
        return [chunk for chunk in chunks if masks.get(chunk.sequence) not in late]

    def _advance(self, chunks: list[Chunk], logits: Tensor) -> None:
        rows = [self._row(chunk.sequence, index) for chunk in chunks for index in chunk.sampled]
        tokens, row = sample(logits, rows) if rows else [], 0
        for chunk in chunks:
            sequence, count = chunk.sequence, len(chunk.sampled)
            if count:
                self._accept(chunk, tokens[row : row + count], logits[row : row + count])
                row += count
            else:
                self.scheduler.advance(chunk)
            if sequence in self.outputs and sequence.computed == len(sequence.tokens):
                kv = self.model.capture(sequence) if sequence.job.capture else None
                self._emit(sequence, Output(finish=sequence.finish, kv=kv))

    def _accept(self, chunk: Chunk, tokens: list[int], logits: Tensor) -> None:
        """Each token past the first stands only if the guess before it was right."""
        sequence, job, outputs = chunk.sequence, chunk.sequence.job, []
        guesses = sequence.take_back_guesses()
        for token, guess, own in zip(tokens, [*guesses, None], logits, strict=True):
            sequence.append(token)
            if sequence in self._constraints:
                self._constraints[sequence].advance(token)
            logprobs = _logprobs(own, token, job) if job.score or job.top is not None else None
            finish = None if job.capture else sequence.finish  # its KV takes one more step
            outputs.append(Output(token, finish, logprobs=logprobs, accepted=token == guess))
            if sequence.finish or token != guess:
                break
        sequence.guessed += len(guesses)
        sequence.accepted += sum(output.accepted for output in outputs)
        self.scheduler.advance(
            chunk._replace(end=len(sequence.tokens) - (not outputs[-1].accepted))
        )
        for output in (outputs[0]._replace(guessed=len(guesses)), *outputs[1:]):
            self._emit(sequence, output)

    def _row(self, sequence: Sequence, index: int) -> Row:
        """For sampling the token after `index`."""
        job, constraint = sequence.job, self._constraints.get(sequence)
        assert job.sampling
        tokens = sequence.tokens[: index + 1] if sequence.guesses else sequence.tokens
        allowed = constraint.allowed.result() if constraint else None
        return Row(job.sampling, tokens, len(tokens) - len(job.ids), allowed)

    def _emit(self, sequence: Sequence, output: Output) -> None:
        noted = output._replace(queued=sequence.queued, cached=sequence.cached)
        self.outputs[sequence].put_nowait(noted)
        sequence.queued, sequence.cached = 0.0, 0
        if output.finish:
            self.remove(sequence)


def _logprobs(logits: Tensor, token: int, job: Job) -> dict[int, float]:
    every = logits.float().log_softmax(-1)
    ids = [token, *job.score, *every.topk(job.top or 0).indices.tolist()]
    return dict(zip(ids, every[ids].tolist(), strict=True))
