"""Running the job that answers: once for each choice, from tokens to deltas."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from kvmeld.engines.grammar import Grammar, vocabulary
from kvmeld.engines.interface import Job, Output
from kvmeld.events import Candidate, Delta, RequestError
from kvmeld.methods.text import TextStream
from kvmeld.methods.tools import CallReader
from kvmeld.methods.turn import Turn
from kvmeld.tasks import all_or_first_error

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


async def write_answers(turn: Turn, job: Job, slots: int) -> None:
    """Up to `slots` choices are written at once."""
    free = asyncio.Semaphore(slots)

    async def write(choice: int) -> None:
        async with free:
            await _write(turn, job, choice)

    await all_or_first_error(map(write, range(turn.request.n)))


async def _write(turn: Turn, job: Job, choice: int) -> None:
    request, sampling = turn.request, job.sampling
    if sampling and sampling.seed is not None:
        job = replace(job, sampling=replace(sampling, seed=sampling.seed + choice))
    reader = CallReader(job.model, request) if request.offered_tools else None
    text = TextStream(job.model.tokenizer, request.stop, job.ids[-1], keep_special=bool(reader))
    prefill = "sharer_prefill" if turn.method == "sharer_only" else "receiver_prefill"
    called, outputs = False, turn.run(job, prefill, "decode", count_prompt=choice == 0)
    if job.grammar:
        outputs = _valid_json(outputs, job.grammar, request.schema_field)
    async with aclosing(outputs):
        async for output in outputs:
            assert output.token is not None
            ended = output.finish == "stop"
            piece = "" if ended else text.push(output.token)
            piece += text.finish() if output.finish else ""
            finish: str | None = "stop" if text.stopped else output.finish
            if job.grammar and text.stopped:
                raise RequestError("a stop string cut the JSON answer short", "stop")
            piece, calls = reader.push(piece, bool(finish)) if reader else (piece, [])
            called = called or bool(calls)
            if called and (finish == "stop" or not request.parallel_tool_calls):
                finish = "tool_calls"
            candidates = _candidates(job, output) if request.logprobs and not ended else []
            scored = output.logprobs if turn.control.scored else None
            turn.emit(Delta(output.token, piece, choice, finish, calls, candidates, scored))
            if finish:
                return


async def _valid_json(
    outputs: AsyncGenerator[Output, None], grammar: Grammar, field: str
) -> AsyncGenerator[Output, None]:
    """Pass on the outputs, but fail the request if the grammar gave up before their end."""
    tokens: list[int] = []

    async def check(whole: bool) -> None:
        if reason := await grammar.failure(tokens, whole):
            raise RequestError(reason, field)

    async with aclosing(outputs):
        try:
            async for output in outputs:
                assert output.token is not None
                if output.finish == "stop":
                    await check(whole=True)
                tokens.append(output.token)
                yield output
        except RuntimeError:  # vLLM aborts a job whose matcher fails, and does not say why
            await check(whole=False)
            raise


def _candidates(job: Job, output: Output) -> list[Candidate]:
    assert output.logprobs and output.token is not None
    likeliest = sorted(output.logprobs, key=output.logprobs.__getitem__, reverse=True)[: job.top]
    return [
        Candidate(vocabulary(job.model).decode_bytes([i]), max(output.logprobs[i], _LEAST_LOGPROB))
        for i in (output.token, *likeliest)
    ]
