"""What every engine is told at start-up."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from kvmeld_adapters.errors import InputError

CPU_KV_BYTES = 4 * 2**30
MOST_JOBS = 3  # past this, batching uses the arithmetic better than speculation does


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
    interactive: bool = True  # whether one request often runs alone
    cpu_prefix_tokens: int = 8192  # kept idle for each model: a CPU commits only the pages in use

    def offline(self) -> Self:
        """For batches that nobody is waiting on: long steps, and finer sharing of prefixes."""
        if self.device.type == "cuda":
            return replace(self, max_running=max(self.max_running, 256))
        return replace(
            self, page_size=8, step_tokens=1024, cpu_prefix_tokens=20_480, interactive=False
        )


def too_little_memory(total: int, token_bytes: int) -> InputError:
    return InputError(
        f"{total} bytes of KV memory are too few: each token takes {token_bytes}. "
        "Raise --kv-cache-memory."
    )
