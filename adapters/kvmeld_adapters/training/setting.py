"""What a run needs besides its recipe."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate import PartialState

from kvmeld_adapters.cache import DiskCache
from kvmeld_adapters.messages import Sharer
from kvmeld_adapters.meter import Meter
from kvmeld_adapters.models import LanguageModel


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype  # of the frozen models; the adapter learns in float32
    processes: PartialState
    cache: DiskCache
    start_sharer: Callable[[LanguageModel], Sharer]
    engine_bytes: int  # the KV memory that `start_sharer` takes
    meter: Meter
