"""Cache-to-Cache: both models prefill, and fusers add the sharers' KV into the receiver's."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvmeld.engines.interface import Capture, Job
from kvmeld.events import RequestError
from kvmeld.methods.alone import receiver_only
from kvmeld.methods.drafts import collect
from kvmeld.methods.pair import Link, Pair
from kvmeld.methods.turn import Turn
from kvmeld.request import ChatRequest
from kvmeld_adapters.c2c.alignment import Plan, Tokens, unaligned
from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.chat import Messages, Prompt
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel

_FUSION_TOKENS = 256  # at a time: this bounds working memory, and other requests' wait


async def c2c(turn: Turn) -> Job:
    if turn.request.sharer_messages:
        raise RequestError("c2c fuses one shared prompt: use messages alone", "sharer_messages")
    turn.adapters = [link.name for link in turn.pair.fusers]
    if not any(link.adapter.units for link in turn.pair.fusers):  # every gate is closed
        return await receiver_only(turn)
    return await follow_plan(turn, make_plan(turn.pair, turn.request, turn.render))


def make_plan(
    pair: Pair, request: ChatRequest, render: Callable[[LanguageModel, Messages, str], Prompt]
) -> Plan:
    messages, prefix = request.conversation, request.prefix
    prompt = render(pair.receiver, messages, prefix)
    if not pair.aligner:
        return unaligned(prompt, len(pair.receiver.tokenizer.encode(prefix).ids))
    theirs = render(pair.fusers[0].sharer, messages, prefix)
    try:
        return pair.aligner.plan(messages, prefix, prompt, theirs)
    except InputError as error:
        raise RequestError(str(error), "messages") from error


async def follow_plan(turn: Turn, plan: Plan) -> Job:
    receiver, depth = turn.pair.receiver, turn.pair.receiver.shape.layers
    links = [link for link in turn.pair.fusers if link.adapter.units and plan.fused]
    answer = turn.answer_job(receiver, plan.receiver.ids, plan.receiver.positions)
    for link in links:
        turn.room(link.sharer, plan.sharer.positions[-1] + 1, 0)
    copies = min(len(plan.fused), 2)  # appending a section briefly takes two
    await turn.admit(
        turn.kv_bytes(receiver, depth, len(plan.receiver.ids) * copies)
        + sum(
            turn.kv_bytes(link.sharer, len(link.adapter.sharer_layers), len(plan.sharer.ids))
            for link in links
        )
    )

    shared = []
    for link in links:
        start, end, source = plan.fused[-1]
        job = _prefill(link.sharer, plan.sharer, source + end - start, link.adapter.sharer_layers)
        shared.append((await collect(turn.run(job, "sharer_prefill"))).kv)

    # A section attends to its own unfused KV, and to the fused KV of those before it.
    kv = None
    for start, end, source in plan.fused:
        job = _prefill(receiver, plan.receiver, end, list(range(depth)), kv)
        fresh = (await collect(turn.run(job, "receiver_prefill"))).kv
        kv = fresh if kv is None else torch.cat([kv, fresh], dim=2)
        for low in range(0, end - start, _FUSION_TOKENS):
            high = min(low + _FUSION_TOKENS, end - start)
            sent = [s[:, :, source + low : source + high] for s in shared]
            _fuse(links, sent, kv[:, :, start + low : start + high], turn.pair.parallel)
            turn.lap("transfer")
            await asyncio.sleep(0)
    return replace(answer, resume=kv)


def _prefill(
    model: LanguageModel, tokens: Tokens, end: int, layers: list[int], resume: Tensor | None = None
) -> Job:
    capture = Capture(layers, 0 if resume is None else resume.shape[2])
    return Job(model, tokens.ids[:end], None, tokens.positions[:end], resume, capture=capture)


@torch.inference_mode()
def _fuse(links: list[Link[Fuser]], sent: list[Tensor], kv: Tensor, parallel: bool) -> None:
    """In parallel, each fuser reads the unfused `kv`; in sequence, the previous one's result."""
    seen = kv.clone() if parallel and len(links) > 1 else kv
    for link, sharer_kv in zip(links, sent, strict=True):
        kv += link.adapter(sharer_kv, seen)
