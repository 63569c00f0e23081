"""One model's step: schedule, run, hand out the results."""

import asyncio
from collections.abc import Callable

from torch import Tensor

from kvmeld.engines.embedded.batch import Batch, build_batch
from kvmeld.engines.embedded.paged_model import PagedModel
from kvmeld.engines.embedded.scheduler import Chunk, Scheduler, Sequence
from kvmeld.engines.interface import Job, Output
from kvmeld.engines.sampler import Row, sample


class Runner:
    def __init__(self, model: PagedModel, scheduler: Scheduler) -> None:
        self.model, self.scheduler = model, scheduler
        self.decode: Callable[[Batch], Tensor] = model.forward  # for one token a sequence
        self.outputs: dict[Sequence, asyncio.Queue[Output | Exception]] = {}

    def add(self, job: Job) -> Sequence:
        sequence = Sequence(job)
        self.outputs[sequence] = asyncio.Queue()
        self.scheduler.waiting.append(sequence)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.outputs.pop(sequence, None)

    def step(self) -> None:
        admitted, chunks = self.scheduler.schedule()
        try:
            for sequence in admitted:
                self.model.fill(sequence)
            self._advance(chunks)
        except Exception as error:  # such as running out of memory: later jobs may still succeed
            for sequence in {*admitted, *(chunk.sequence for chunk in chunks)} & set(self.outputs):
                self.outputs[sequence].put_nowait(error)
                self.remove(sequence)

    def _advance(self, chunks: list[Chunk]) -> None:
        batch = build_batch(
            chunks, self.model.decoder, self.model.page_size, self.model.side_layers
        )
        logits = (self.decode if len(batch.ids) == len(chunks) else self.model.forward)(batch)
        samplers = [chunk.sequence for chunk in chunks if chunk.samples]
        rows = [Row(s.job.sampling, s.tokens) for s in samplers if s.job.sampling]
        tokens = sample(logits, rows) if rows else []
        for chunk in chunks:
            self.scheduler.advance(chunk)
            sequence = chunk.sequence
            if sequence.finish and chunk.end == len(sequence.tokens):
                kv = self.model.capture(sequence) if sequence.job.capture else None
                self._emit(sequence, Output(finish=sequence.finish, kv=kv))
        for row, (sequence, token) in enumerate(zip(samplers, tokens, strict=True)):
            job = sequence.job
            sequence.append(token)
            scored = job.score or job.top is not None
            logprobs = _logprobs(logits[row], token, job) if scored else None
            finish = None if job.capture else sequence.finish  # its KV takes one more step
            self._emit(sequence, Output(token, finish, logprobs=logprobs))

    def _emit(self, sequence: Sequence, output: Output) -> None:
        self.outputs[sequence].put_nowait(output._replace(queued=sequence.queued))
        sequence.queued = 0.0
        if output.finish:
            self.remove(sequence)


def _logprobs(logits: Tensor, token: int, job: Job) -> dict[int, float]:
    every = logits.float().log_softmax(-1)
    ids = [token, *job.score, *every.topk(job.top or 0).indices.tolist()]
    return dict(zip(ids, every[ids].tolist(), strict=True))
