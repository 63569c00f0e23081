"""How a sharer drafts, for serving and for training alike."""

import asyncio
from collections.abc import AsyncIterable, Sequence

from kvmeld.engines.interface import Capture, Engine, Job, Output, Sampling
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.sharer import Ask, Message


def draft_job(sharer: LanguageModel, prompt: list[int], max_tokens: int, layers: list[int]) -> Job:
    """Greedy, with the sharer's own repetition penalty, up to its tokenizer's EOS or pad."""
    tokenizer = sharer.tokenizer.hf
    sampling = Sampling(
        max_tokens,
        stop_ids=frozenset({tokenizer.eos_token_id, tokenizer.pad_token_id} - {None}),
        repetition_penalty=sharer.generation.repetition_penalty or 1.0,
    )
    return Job(sharer, prompt, sampling, capture=Capture(layers, len(prompt), rope=False))


async def collect(outputs: AsyncIterable[Output]) -> Message:
    """The tokens and the KV of a job that captures."""
    results = [output async for output in outputs]
    assert results[-1].kv is not None
    return Message([r.token for r in results if r.token is not None], results[-1].kv)


async def collect_draft(sharer: LanguageModel, outputs: AsyncIterable[Output]) -> Message:
    """A closing EOS is part of the draft; a closing pad is not."""
    ids, kv = await collect(outputs)
    tokenizer = sharer.tokenizer.hf
    if ids[-1] == tokenizer.pad_token_id != tokenizer.eos_token_id:
        return Message(ids[:-1], kv[:, :, :-1])
    return Message(ids, kv)


class BatchedSharer:
    """Implements training's `Sharer` on an engine."""

    def __init__(self, engine: Engine, sharer: LanguageModel) -> None:
        self.engine, self.sharer = engine, sharer

    def __call__(self, asks: Sequence[Ask], layers: list[int], max_tokens: int) -> list[Message]:
        async def answer(prompt: list[int], forced: list[int] | None) -> Message:
            if forced is None:
                job = draft_job(self.sharer, prompt, max_tokens, layers)
                return await collect_draft(self.sharer, self.engine.run(job))
            job = Job(
                self.sharer, prompt + forced, capture=Capture(layers, len(prompt), rope=False)
            )
            return Message(forced, (await collect(self.engine.run(job))).kv)

        async def answer_all() -> list[Message]:
            return await asyncio.gather(*(answer(*ask) for ask in asks))

        return asyncio.run(answer_all())
