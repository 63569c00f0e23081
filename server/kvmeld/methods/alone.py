"""The controls: one model answers by itself."""

from kvmeld.engines.interface import Job
from kvmeld.methods.turn import Turn
from kvmeld_adapters.chat import Messages
from kvmeld_adapters.models import LanguageModel


async def receiver_only(turn: Turn) -> Job:
    return await _alone(turn, turn.pair.receiver, turn.request.conversation)


async def sharer_only(turn: Turn) -> Job:
    pair = turn.pair
    return await _alone(turn, pair.sharer, pair.sharer_conversation(turn.request))


async def _alone(turn: Turn, model: LanguageModel, messages: Messages) -> Job:
    answer = turn.answer_job(model, turn.render(model, messages, turn.request.prefix).ids)
    await turn.admit()
    return answer
