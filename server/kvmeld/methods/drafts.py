"""How a sharer drafts: for serving, training and audits alike."""

import asyncio
import uuid
from collections.abc import AsyncIterable, Sequence
from dataclasses import replace

import torch

from kvmeld.engines.interface import Capture, Engine, Job, Output, Sampling
from kvmeld_adapters.messages import Ask, Message
from kvmeld_adapters.models import LanguageModel


def draft_job(
    sharer: LanguageModel, prompt: list[int], max_tokens: int, layers: Sequence[int] = ()
) -> Job:
    """Greedy, with the sharer's own repetition penalty, up to any of its end tokens or its pad."""
    sampling = Sampling(
        max_tokens,
        stop_ids=sharer.end_ids | ({sharer.tokenizer.hf.pad_token_id} - {None}),
        repetition_penalty=sharer.generation.repetition_penalty or 1.0,
    )
    capture = Capture(list(layers), len(prompt), rope=False) if layers else None
    return Job(sharer, prompt, sampling, capture=capture)


def forced_job(
    sharer: LanguageModel, prompt: list[int], message: list[int], layers: list[int]
) -> Job:
    """Capture a given message, as if the sharer had drafted it."""
    return Job(sharer, prompt + message, capture=Capture(layers, len(prompt), rope=False))


def no_message() -> Message:
    return Message([], torch.empty(0, 2, 0, 0, 0))


async def collect(outputs: AsyncIterable[Output]) -> Message:
    """The tokens that a job sampled, and the KV that it captured."""
    results = [output async for output in outputs]
    kv = no_message().kv if results[-1].kv is None else results[-1].kv
    return Message([r.token for r in results if r.token is not None], kv)


async def collect_draft(sharer: LanguageModel, outputs: AsyncIterable[Output]) -> Message:
    """A closing end token is part of the draft; a closing pad is not."""
    ids, kv = await collect(outputs)
    tokenizer = sharer.tokenizer.hf
    if ids and ids[-1] == tokenizer.pad_token_id != tokenizer.eos_token_id:
        return Message(ids[:-1], kv[:, :, :-1])
    return Message(ids, kv)


async def make_messages(
    engine: Engine, sharer: LanguageModel, asks: Sequence[Ask], layers: list[int]
) -> list[Message]:
    """What training and audits ask of a sharer, all in one batch."""
    scope = uuid.uuid4().hex  # so that earlier batches cannot change this one's rounding

    async def answer(ask: Ask) -> Message:
        if ask.forced is None:
            job = draft_job(sharer, list(ask.prompt), ask.max_tokens, layers)
            return await collect_draft(sharer, engine.run(replace(job, scope=scope)))
        if not layers or not ask.forced:
            return no_message()._replace(ids=list(ask.forced))
        job = forced_job(sharer, list(ask.prompt), list(ask.forced), layers)
        return Message(list(ask.forced), (await collect(engine.run(replace(job, scope=scope)))).kv)

    return await asyncio.gather(*map(answer, asks))
