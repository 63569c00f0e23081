"""Checks that can take long. They run on a thread, so that other streams go on meanwhile."""

from kvmeld.engines.grammar import checked_schema, vocabulary
from kvmeld.events import RequestError
from kvmeld.methods.turn import Turn, too_long
from kvmeld.request import ChatRequest
from kvmeld_adapters.chat import MOST_CHARACTERS_A_TOKEN
from kvmeld_adapters.errors import InputError

_CHEAP_CHARACTERS = 16_384
_FAR_TOO_LONG = 2  # times the context; nearer than that, the method decides


def is_costly(request: ChatRequest) -> bool:
    messages = (*request.messages, *(request.sharer_messages or ()))
    long = sum(len(message.content) for message in messages) > _CHEAP_CHARACTERS
    return long or request.logprobs or request.answer_schema is not None


def screen(turn: Turn) -> None:
    request, pair = turn.request, turn.pair
    alone = {"receiver_only": pair.receiver, "sharer_only": pair.sharer}.get(turn.method)
    prompts = {pair.sharer: pair.sharer_conversation(request), pair.receiver: request.conversation}
    for model, messages in prompts.items():
        text, context = "".join(m["content"] for m in messages), turn.engine.context(model)
        # Text that is longer still is refused by its length alone.
        if alone in (None, model) and context < len(text) <= context * MOST_CHARACTERS_A_TOKEN:
            count = len(model.tokenizer.backend.encode_batch_fast([text])[0])  # which frees the GIL
            if count > _FAR_TOO_LONG * context:
                raise too_long(f"{model.name} holds {context} tokens, but its prompt has {count}")
    answerer = alone or pair.receiver
    if request.logprobs:
        vocabulary(answerer)
    if (schema := request.answer_schema) is not None:
        try:
            turn.schema = checked_schema(answerer, schema)
        except InputError as error:
            param = "tools" if request.forced_tools else "response_format"
            raise RequestError(str(error), param) from error
