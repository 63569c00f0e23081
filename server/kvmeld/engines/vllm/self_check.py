"""Proves at start-up that the hook takes effect in the model as vLLM compiled and graphed it."""

from collections.abc import AsyncIterator, Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvmeld.engines.interface import Capture, Job, Output, Sampling
from kvmeld_adapters.models import LanguageModel
from kvmeld_kernels.side import SideMemory

_TOKENS = 12
_KEY_SPREAD = 0.1  # above what bfloat16's rounding adds up to, and below what RoPE does


async def self_check(
    run: Callable[[Job], AsyncIterator[Output]], model: LanguageModel, side_layers: list[int]
) -> None:
    """Raise `ValueError` with the reason if it does not. The arena must still be full of NaN."""
    layers, vocabulary = list(range(model.shape.layers)), model.config.vocab_size

    async def captured(job: Job) -> Tensor:
        kv = [output.kv async for output in run(job)][-1]
        assert kv is not None
        return kv

    async def logits(job: Job) -> Tensor:
        scored = replace(job, sampling=Sampling(1), score=range(min(vocabulary, 100)))
        return torch.tensor(
            [[(o.logprobs or {})[i] for i in scored.score] async for o in run(scored)]
        )

    # A repeated token has the same keys everywhere, once RoPE is undone.
    repeated = [vocabulary // 2] * _TOKENS
    kv = await captured(Job(model, repeated, Sampling(3), capture=Capture(layers, rope=False)))
    _require(kv[:, :, :_TOKENS].isfinite().all(), "capture is skipped while prefilling")
    _require(kv.isfinite().all(), "capture is skipped while decoding")
    for layer, keys in enumerate(kv[:, 0, :_TOKENS].float()):
        spread = (keys - keys[0]).norm() / keys.norm()
        _require(spread < _KEY_SPREAD, f"the RoPE of layer {layer} cannot be undone")

    plain = Job(model, [vocabulary * (i + 1) // (2 * _TOKENS) for i in range(_TOKENS)])
    kv = (await captured(replace(plain, capture=Capture(layers))))[:, :, :-1]
    resumed = replace(plain, resume=kv)  # its one step has the shape of decoding
    expected, actual = await logits(plain), await logits(resumed)
    blanked = await logits(replace(plain, resume=torch.zeros_like(kv)))
    error = (actual - expected).norm()
    _require(3 * error < (blanked - expected).norm(), "resumed KV does not take effect")

    if side_layers:
        values = kv[side_layers, 1].flip(-1)
        side = SideMemory(side_layers, torch.stack([values, 30 * values], dim=1))
        for job, alone, when in ((plain, expected, "prefilling"), (resumed, actual, "decoding")):
            change = (await logits(replace(job, side=side)) - alone).norm()
            _require(change > 3 * error, f"the side memory is not read while {when}")


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(reason)
