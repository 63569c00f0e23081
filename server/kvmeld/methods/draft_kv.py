"""Draft-KV: the sharer drafts an answer, and the receiver reads the draft's KV, never its text."""

from dataclasses import replace

from kvmeld.engines.interface import Job
from kvmeld.methods.drafts import draft_job, forced_job
from kvmeld.methods.turn import Turn
from kvmeld_adapters.models import LanguageModel


async def draft_kv(turn: Turn) -> Job:
    request, receiver, link = turn.request, turn.pair.receiver, turn.pair.bridge
    assert link
    sharer, bridge, layers = link.sharer, link.adapter, link.adapter.sharer_layers
    config = bridge.config

    prompt = turn.render(sharer, turn.pair.sharer_conversation(request)).ids
    if config.source == "prompt":  # the paper's ablation
        size, usual = turn.room(sharer, 0, len(prompt)), 0.0
        job = forced_job(sharer, [], prompt, layers)
    else:
        size = turn.room(sharer, len(prompt), request.max_draft_tokens, turn.pair.max_draft_tokens)
        job, usual = draft_job(sharer, prompt, size, layers), size * (config.answer_ratio or 0)
    ids = turn.render(receiver, request.conversation, request.prefix).ids
    entries = size + bridge.extra_entries
    answer = turn.answer_job(receiver, ids, side=entries, default_tokens=round(usual))
    await turn.admit(
        turn.kv_bytes(sharer, len(layers), size)
        + turn.kv_bytes(receiver, len(bridge.receiver_layers), entries)
    )

    turn.adapters = [link.name]
    draft, kv = await turn.write_draft(job)
    if kv.shape[2]:  # with an empty draft, the receiver answers alone
        prefix = len((await turn.offload(receiver.tokenizer.encode, request.prefix)).ids)
        opening = _json_start(sharer, draft) if turn.schema else 0
        side = bridge.side_memory(bridge(kv), draft, ids, prefix, opening)
        answer = replace(answer, side=side, expected=draft[prefix:] if turn.pair.speculator else ())
        turn.lap("transfer")
    return answer


def _json_start(sharer: LanguageModel, draft: list[int]) -> int | None:
    """An answer that must be JSON can follow the draft only from where that turns to JSON."""
    texts = (sharer.tokenizer.decode([token]).lstrip() for token in draft)
    return next((index for index, text in enumerate(texts) if text.startswith(("{", "["))), None)
