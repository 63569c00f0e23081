"""Running the job that answers: once for each choice, from tokens to deltas."""

from contextlib import aclosing
from dataclasses import replace

from kvmeld.engines.grammar import vocabulary
from kvmeld.engines.interface import Job, Output
from kvmeld.events import Candidate, Delta
from kvmeld.methods.text import TextStream
from kvmeld.methods.tools import CallReader
from kvmeld.methods.turn import Turn
from kvmeld.tasks import all_or_first_error

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


async def write_answers(turn: Turn, job: Job) -> None:
    await all_or_first_error(_write(turn, job, choice) for choice in range(turn.request.n))


async def _write(turn: Turn, job: Job, choice: int) -> None:
    request, sampling = turn.request, job.sampling
    if sampling and sampling.seed is not None:
        job = replace(job, sampling=replace(sampling, seed=sampling.seed + choice))
    reader = CallReader(job.model, request) if request.offered_tools else None
    text = TextStream(job.model.tokenizer, request.stop, job.ids[-1], keep_special=bool(reader))
    prefill = "sharer_prefill" if turn.method == "sharer_only" else "receiver_prefill"
    called = False
    async with aclosing(turn.run(job, prefill, "decode")) as outputs:
        async for output in outputs:
            assert output.token is not None
            ended = output.finish == "stop"
            piece = "" if ended else text.push(output.token)
            piece += text.finish() if output.finish else ""
            finish: str | None = "stop" if text.stopped else output.finish
            piece, calls = reader.push(piece, bool(finish)) if reader else (piece, [])
            called = called or bool(calls)
            if called and (finish == "stop" or not request.parallel_tool_calls):
                finish = "tool_calls"
            candidates = _candidates(job, output) if request.logprobs and not ended else []
            scored = output.logprobs if turn.control.scored else None
            turn.emit(Delta(output.token, piece, choice, finish, calls, candidates, scored))
            if finish:
                return


def _candidates(job: Job, output: Output) -> list[Candidate]:
    assert output.logprobs and output.token is not None
    likeliest = sorted(output.logprobs, key=output.logprobs.__getitem__, reverse=True)[: job.top]
    return [
        Candidate(vocabulary(job.model).decode_bytes([i]), max(output.logprobs[i], _LEAST_LOGPROB))
        for i in (output.token, *likeliest)
    ]
