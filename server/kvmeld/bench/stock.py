"""The baseline that people would build without kvmeld: text-to-text on stock vLLM."""

import gc
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from kvmeld.bench.senders import Send, Timing
from kvmeld.bench.workloads import Json
from kvmeld.engines.options import EngineOptions
from kvmeld.engines.vllm import arguments
from kvmeld.methods.pair import Pair
from kvmeld.methods.t2t import with_draft
from kvmeld_adapters.models import LanguageModel

CONTEXT = 4608
KV_BYTES = 2**30  # for each model


class Stock:
    """vLLM with no plugin and its default settings, but for its memory and context."""

    def __init__(self, model: LanguageModel, options: EngineOptions, **given: Any) -> None:
        arguments.prepare(options)
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        settings = AsyncEngineArgs(
            model=str(model.folder),
            dtype=str(options.dtype).removeprefix("torch."),
            max_model_len=min(CONTEXT, model.config.max_position_embeddings),
            kv_cache_memory_bytes=KV_BYTES,
            gpu_memory_utilization=0.01,
            **given,
        )
        self._llm = AsyncLLM.from_engine_args(settings)

    async def generate(self, ids: list[int], tokens: int, stop: bool = False) -> AsyncIterator[int]:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        params = SamplingParams(
            max_tokens=tokens, temperature=0, ignore_eos=not stop, detokenize=False
        )
        params.output_kind = RequestOutputKind.DELTA
        async for result in self._llm.generate(tokens_input(ids), params, uuid.uuid4().hex):
            for token in result.outputs[0].token_ids:
                yield token

    def close(self) -> None:
        self._llm.shutdown()
        del self._llm
        gc.collect()  # as in `VllmEngine.close`


def text_to_text(pair: Pair, sharer: Stock, receiver: Stock) -> Send:
    """It is called in this process, which spares it the cost of HTTP."""

    async def send(body: Json) -> Timing:
        start, messages = time.perf_counter(), body["messages"]
        ids = pair.sharer.tokenizer.render(messages).ids
        draft = [token async for token in sharer.generate(ids, body["max_draft_tokens"], True)]
        messages = with_draft(messages, pair.sharer.tokenizer.decode(draft))
        answer = receiver.generate(pair.receiver.tokenizer.render(messages).ids, body["max_tokens"])
        tokens = [time.perf_counter() async for _ in answer]
        return Timing(start, tokens, time.perf_counter(), len(draft))

    return send


@contextmanager
def stock_pair(pair: Pair, options: EngineOptions, speculate: bool) -> Iterator[Send]:
    drafter = {"method": "draft_model", "model": str(pair.receiver.folder)}
    config = drafter | {"num_speculative_tokens": arguments.GUESSES} if speculate else None
    with (
        closing(Stock(pair.sharer, options, speculative_config=config)) as sharer,
        closing(Stock(pair.receiver, options)) as receiver,
    ):
        yield text_to_text(pair, sharer, receiver)
