"""Draft-KV: the sharer drafts an answer, and the receiver reads the draft's KV, never its text."""

from dataclasses import replace

from kvmeld.engines.interface import Job, SideMemory
from kvmeld.methods.drafts import collect_draft, draft_job
from kvmeld.methods.turn import Turn


async def draft_kv(turn: Turn) -> Job:
    request, receiver, link = turn.request, turn.pair.receiver, turn.pair.bridge
    assert link
    sharer, bridge = link.sharer, link.adapter

    prompt = turn.render(sharer, turn.pair.sharer_conversation(request)).ids
    cap = turn.room(sharer, len(prompt), request.max_draft_tokens, bridge.config.max_draft_tokens)
    ids = turn.render(receiver, request.conversation, request.prefix).ids
    usual = round(cap * (bridge.config.answer_ratio or 0))
    answer = turn.answer_job(receiver, ids, side=cap, default_tokens=usual)
    await turn.admit(
        turn.kv_bytes(sharer, len(bridge.sharer_layers), cap)
        + turn.kv_bytes(receiver, len(bridge.receiver_layers), cap)
    )

    turn.adapters, turn.draft = [link.name], (sharer, [])
    if cap:
        job = draft_job(sharer, prompt, cap, bridge.sharer_layers)
        draft = await collect_draft(sharer, turn.run(job, "sharer_prefill", "draft"))
        turn.draft = sharer, draft.ids
        if draft.ids:  # with an empty draft, the receiver answers alone
            answer = replace(answer, side=SideMemory(bridge.receiver_layers, bridge(draft.kv)))
        turn.lap("transfer")
    return answer
