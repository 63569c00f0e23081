"""Text-to-text: the sharer's draft is put in the receiver's prompt."""

from kvmeld.engines.interface import Job
from kvmeld.methods.drafts import draft_job
from kvmeld.methods.turn import Turn
from kvmeld_adapters.chat import Messages

# From the text-to-text control in Draft-KV (Wu et al., 2026).
_TEMPLATE = (
    "{asked}\n\nA collaborating model proposed the draft answer below. Treat it as fallible "
    "evidence, check it, and then answer the original request.\n\n"
    "<collaborator_draft>\n{draft}\n</collaborator_draft>"
)


async def t2t(turn: Turn) -> Job:
    receiver, messages = turn.pair.receiver, await draft_as_text(turn)
    prompt = await turn.offload(turn.render, receiver, messages, turn.request.prefix)
    return turn.answer_job(receiver, prompt.ids)


async def draft_as_text(turn: Turn) -> Messages:
    """Admit the request, let the sharer draft, and return the conversation with the draft in it."""
    request, pair = turn.request, turn.pair
    frame = turn.render(pair.receiver, with_draft(request.conversation, "."), request.prefix).ids
    turn.answer_job(pair.receiver, frame)
    used = len(frame) + (request.most_tokens or 1)
    spare = turn.room(pair.receiver, used - 1, request.max_draft_tokens, pair.max_draft_tokens)
    prompt = turn.render(pair.sharer, pair.sharer_conversation(request)).ids
    cap = turn.room(pair.sharer, len(prompt), request.max_draft_tokens, spare)
    await turn.admit()
    draft, _ = await turn.write_draft(draft_job(pair.sharer, prompt, cap))
    return with_draft(request.conversation, pair.sharer.tokenizer.decode(draft))


def with_draft(messages: Messages, draft: str) -> Messages:
    """With an empty draft, the receiver answers alone."""
    if not draft.strip():
        return messages
    *earlier, last = messages
    if last["role"] != "user":
        earlier, last = list(messages), {"role": "user", "content": ""}
    content = _TEMPLATE.format(asked=last["content"], draft=draft).lstrip()
    return [*earlier, {"role": "user", "content": content}]
