"""Routing: the receiver answers alone if it is confident, and otherwise gets the sharer's help."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from statistics import fmean

from kvmeld.engines.interface import Job, Sampling
from kvmeld.events import RequestError
from kvmeld.methods.turn import Turn

PROBE_TOKENS = 4


class _ConfidentError(Exception):
    """Ends the other method before its first job."""


def confidence(logprobs: Sequence[float]) -> float:
    """Of a greedy answer, from its tokens' log-probabilities."""
    return fmean(logprobs[:PROBE_TOKENS])


async def route(turn: Turn, escalate: Callable[[Turn], Awaitable[Job]]) -> Job:
    request, pair, receiver = turn.request, turn.pair, turn.pair.receiver
    evidence = [message.plain() for message in request.sharer_messages or ()]
    if evidence and evidence != request.conversation:
        # The receiver's confidence says nothing about evidence that it has not seen.
        turn.method = pair.methods[0]
        return await escalate(turn)
    audited = pair.audit.route_threshold if pair.audit else None
    threshold = audited if request.route_threshold is None else request.route_threshold
    if threshold is None:
        message = f"{pair.name} has no audited threshold, so route needs route_threshold"
        raise RequestError(message, "route_threshold")
    ids = turn.render(receiver, request.conversation, request.prefix).ids
    alone = turn.answer_job(receiver, ids)

    async def probe() -> None:
        greedy = Sampling(turn.room(receiver, len(ids), None, PROBE_TOKENS), receiver.end_ids)
        job = replace(alone, sampling=greedy, top=0, grammar=None)
        outputs = turn.run(job, "receiver_prefill", "decode")
        turn.confidence = confidence([output.logprob async for output in outputs])
        if turn.confidence >= threshold:
            raise _ConfidentError

    # The other method checks the request first, so it is refused or not whichever way it goes.
    turn.once_admitted, turn.method = probe, pair.methods[0]
    try:
        return await escalate(turn)
    except _ConfidentError:
        turn.method, turn.adapters = "receiver_only", []
        return alone
