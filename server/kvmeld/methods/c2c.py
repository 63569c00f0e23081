"""Cache-to-Cache: both models prefill, and fusers add the sharers' KV into the receiver's."""

import asyncio
from dataclasses import replace

import torch
from torch import Tensor

from kvmeld.engines.interface import Capture, Job
from kvmeld.events import RequestError
from kvmeld.methods.drafts import collect
from kvmeld.methods.pair import Link
from kvmeld.methods.turn import Turn
from kvmeld_adapters.c2c.alignment import Plan, Tokens, plan_prompt
from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.chat import Messages
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel

_FUSION_TOKENS = 256  # at a time: this bounds working memory, and other requests' wait


async def c2c(turn: Turn) -> Job:
    if turn.request.sharer_messages:
        raise RequestError("c2c fuses one shared prompt: use messages alone", "sharer_messages")
    return await fuse_prompt(turn, turn.request.conversation)


async def fuse_prompt(turn: Turn, messages: Messages) -> Job:
    pair, prefix = turn.pair, turn.request.prefix
    turn.adapters = [link.name for link in pair.fusers]
    any_open = any(link.adapter.units for link in pair.fusers)

    def plan(messages: Messages) -> Plan:
        aligner = pair.aligner if any_open else None  # else the receiver answers exactly as alone
        try:
            return plan_prompt(pair.sharer, pair.receiver, aligner, messages, prefix, turn.render)
        except InputError as error:
            raise RequestError(str(error), "messages") from error

    own = await turn.offload(plan, messages)
    return await follow_plan(turn, own, [plan(donor) for donor in turn.control.donors])


async def follow_plan(turn: Turn, plan: Plan, donors: list[Plan]) -> Job:
    """The sharers read `plan`, or, in an audit, each of the `donors` instead."""
    receiver, depth = turn.pair.receiver, turn.pair.receiver.shape.layers
    links = [link for link in turn.pair.fusers if link.adapter.units and plan.fused]
    answer = turn.answer_job(receiver, plan.receiver.ids, plan.receiver.positions)
    for link in links:
        turn.room(link.sharer, plan.sharer.positions[-1] + 1, 0)
    sources, sections = donors or [plan], plan.fused if links else []
    copies = min(len(sections), 2)  # appending a section briefly takes two
    await turn.admit(
        turn.kv_bytes(receiver, depth, len(plan.receiver.ids) * copies)
        + len(sources)
        * sum(
            turn.kv_bytes(link.sharer, len(link.adapter.sharer_layers), len(plan.sharer.ids))
            for link in links
        )
    )
    owner, reusable = (turn.control.scope, turn.pair.name), not (turn.pair.aligner or donors)
    ids = plan.receiver.ids[: sections[0].end] if sections and reusable else []
    parts = turn.prefixes.find(owner, ids[:-1])
    done = sum(part.shape[2] for part in parts)
    shared = [[await _share(turn, link, plan, each, done) for each in sources] for link in links]

    # A section attends to its own unfused KV, and to the fused KV of those before it.
    kv = None
    for index, (start, end, _) in enumerate(sections):
        job = _prefill(receiver, plan.receiver, done, end, list(range(depth)))
        parts.append((await collect(turn.run(replace(job, resume=kv), "receiver_prefill"))).kv)
        section = parts[-1][:, :, max(start - done, 0) :]
        for low in range(0, section.shape[2], _FUSION_TOKENS):
            span = slice(low, low + _FUSION_TOKENS)
            sent = [[source[index][:, :, span] for source in each] for each in shared]
            _fuse(links, sent, section[:, :, span], turn.pair.parallel)
            turn.lap("transfer")
            await asyncio.sleep(0)
        kv = torch.cat(parts, dim=2) if parts[1:] else parts[0]
        parts, done = [kv], end
    if kv is not None:
        turn.prefixes.keep(owner, ids, kv)
        turn.lap("transfer")
    return replace(answer, resume=kv)


async def _share(
    turn: Turn, link: Link[Fuser], plan: Plan, source: Plan, done: int
) -> list[Tensor]:
    """What each section fuses, less the `done` tokens that an earlier request fused."""
    job = _prefill(link.sharer, source.sharer, done, source.sharer_end, link.adapter.sharer_layers)
    kv = (await collect(turn.run(job, "sharer_prefill"))).kv
    return [kv] if done else plan.sections_of(kv, source)


def _prefill(model: LanguageModel, tokens: Tokens, start: int, end: int, layers: list[int]) -> Job:
    return Job(
        model, tokens.ids[:end], None, tokens.positions[:end], capture=Capture(layers, start)
    )


@torch.inference_mode()
def _fuse(links: list[Link[Fuser]], sent: list[list[Tensor]], kv: Tensor, parallel: bool) -> None:
    """In parallel, each fuser reads the unfused `kv`; in sequence, the previous one's result."""
    seen = kv.clone() if parallel and len(links) > 1 else kv
    for link, sources in zip(links, sent, strict=True):
        added = [link.adapter(sharer_kv, seen) for sharer_kv in sources]
        kv += torch.stack(added).mean(0) if added[1:] else added[0]
