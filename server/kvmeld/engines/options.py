"""What every engine is told at start-up."""

from dataclasses import dataclass

import torch

from kvmeld_adapters.errors import InputError

CPU_KV_BYTES = 4 * 2**30


@dataclass(frozen=True)
class EngineOptions:
    device: torch.device
    dtype: torch.dtype
    kv_cache_bytes: int | None = None  # pages of all models, and the arenas
    max_model_len: int | None = None
    max_running: int = 64
    page_size: int = 16
    step_tokens: int | None = None  # the most tokens that a model computes in one step
    compile: bool = True


def too_little_memory(total: int, token_bytes: int) -> InputError:
    return InputError(
        f"{total} bytes of KV memory are too few: each token takes {token_bytes}. "
        "Raise --kv-cache-memory."
    )
