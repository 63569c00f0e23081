"""Preparation that can take long. It runs on a thread, so that other streams go on meanwhile."""

from kvmeld.engines.grammar import Grammar, vocabulary
from kvmeld.events import RequestError
from kvmeld.methods.t2t import with_draft
from kvmeld.methods.turn import Turn
from kvmeld_adapters.errors import InputError


def screen(turn: Turn) -> None:
    """Render the prompts that the method will ask `turn` for, and compile the schema."""
    request, pair = turn.request, turn.pair
    method = pair.methods[0] if turn.method == "route" else turn.method
    answerer = pair.sharer if method == "sharer_only" else pair.receiver
    if method == "sharer_only":
        turn.render(pair.sharer, pair.sharer_conversation(request), request.prefix)
    elif method in ("t2t", "t_c2c"):
        turn.render(pair.receiver, with_draft(request.conversation, "."), request.prefix)
    if turn.method in ("c2c", "draft_kv", "route", "receiver_only"):
        turn.render(pair.receiver, request.conversation, request.prefix)
    if method in ("draft_kv", "t2t", "t_c2c"):
        turn.render(pair.sharer, pair.sharer_conversation(request))
    if request.logprobs:
        vocabulary(answerer)
    if (schema := request.answer_schema) is not None:
        try:
            turn.grammar = Grammar(answerer, schema)
        except InputError as error:
            raise RequestError(str(error), request.schema_field) from error
