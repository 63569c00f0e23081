"""Seeded sampling on vLLM's CPU build, whose engine dies if a seeded prompt is split in chunks.

vLLM is asked to decode greedily, and this logits processor leaves it one token to choose.
"""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from kvmeld.engines.interface import Sampling
from kvmeld.engines.sampler import Row, sample

_KEY = "kvmeld_sampling"


def take_over(sampling: Sampling) -> tuple[Sampling, dict[str, Any]]:
    """What to ask of vLLM's own sampler instead, and the request's extra arguments."""
    return Sampling(sampling.max_tokens, sampling.stop_ids, schema=sampling.schema), {
        _KEY: asdict(sampling)
    }


class SeededSampler(AdapterLogitsProcessor):
    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[..., Tensor] | None:
        if not (settings := (params.extra_args or {}).get(_KEY)):
            return None

        def choose(prompt: list[int], sampled: list[int], logits: Tensor) -> Tensor:
            (token,) = sample(
                logits[None], [Row(Sampling(**settings), prompt + sampled, len(sampled))]
            )
            only = torch.full_like(logits, -torch.inf)
            only[token] = 0
            return only

        return choose
