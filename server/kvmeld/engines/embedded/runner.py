"""One model's step: schedule, run, hand out the results."""

import asyncio
from collections.abc import Callable

from torch import Tensor

from kvmeld.engines.embedded.batch import Batch, build_batch
from kvmeld.engines.embedded.paged_model import PagedModel
from kvmeld.engines.embedded.scheduler import Chunk, Scheduler, Sequence
from kvmeld.engines.grammar import Constraint
from kvmeld.engines.interface import Job, Output
from kvmeld.engines.sampler import Row, sample


class Runner:
    def __init__(self, model: PagedModel, scheduler: Scheduler) -> None:
        self.model, self.scheduler = model, scheduler
        self.forward: Callable[[Batch], Tensor] = model.forward
        self.outputs: dict[Sequence, asyncio.Queue[Output | Exception]] = {}
        self.guesses: dict[Sequence, list[int]] = {}  # to check in the next step
        self._constraints: dict[Sequence, Constraint] = {}

    def add(self, job: Job) -> Sequence:
        sequence = Sequence(job)
        if job.sampling and job.sampling.schema:
            self._constraints[sequence] = Constraint(job.model, job.sampling.schema)
        self.outputs[sequence] = asyncio.Queue()
        self.scheduler.waiting.append(sequence)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.outputs.pop(sequence, None)
        self._constraints.pop(sequence, None)

    def step(self) -> None:
        admitted, chunks = self.scheduler.schedule()
        guesses, self.guesses = self.guesses, {}
        chunks = [self.scheduler.extend(c, guesses.get(c.sequence, [])) for c in chunks]
        chunks.sort(key=lambda chunk: chunk.end - chunk.start)  # as the CPU's kernels prefer
        model = self.model
        try:
            for sequence in admitted:
                model.fill(sequence)
            batch = build_batch(
                chunks, {*model.decoder.windows}, model.page_size, model.side_layers
            )
            self._advance(chunks, self.forward(batch))
        except Exception as error:  # such as running out of memory: later jobs may still succeed
            for sequence in {*admitted, *(chunk.sequence for chunk in chunks)} & set(self.outputs):
                self.outputs[sequence].put_nowait(error)
                self.remove(sequence)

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
                self._constraints[sequence].matcher.consume_token(token)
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
        allowed = constraint.allowed() if constraint else None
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
