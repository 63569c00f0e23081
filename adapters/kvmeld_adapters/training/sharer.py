"""The sharer's side of training: run once through an engine, and kept on disk."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from rich.progress import Progress
from safetensors.torch import load_file
from torch import Tensor

from kvmeld_adapters.training.storage import save_atomically

log = logging.getLogger(__name__)

_SHARD = 192


class Ask(NamedTuple):
    prompt: list[int]
    forced: list[int] | None  # the message; None: the sharer drafts it


class Message(NamedTuple):
    ids: list[int]
    kv: Tensor  # [layers, 2, len(ids), heads, head_dim], keys before RoPE


class Sharer(Protocol):
    def __call__(
        self, asks: Sequence[Ask], layers: list[int], max_tokens: int
    ) -> list[Message]: ...


class CachedSharer:
    """Saves messages in shards, named by what was asked, and maps them back from disk."""

    def __init__(self, start: Callable[[], Sharer], folder: Path, progress: Progress) -> None:
        self._sharer = cache(start)  # a resumed run may never need it
        self._folder, self._progress = folder, progress

    def __call__(self, asks: Sequence[Ask], layers: list[int], max_tokens: int) -> list[Message]:
        task = self._progress.add_task("Running the sharer", total=len(asks))
        messages: list[Message] = []
        for start in range(0, len(asks), _SHARD):
            shard = asks[start : start + _SHARD]
            key = repr((shard, layers, max_tokens)).encode()
            path = self._folder / f"messages-{hashlib.sha256(key).hexdigest()[:24]}.safetensors"
            if not path.exists():
                tensors = {}
                for index, (ids, kv) in enumerate(self._sharer()(shard, layers, max_tokens)):
                    tensors[f"{index}.ids"] = torch.tensor(ids, dtype=torch.long)
                    tensors[f"{index}.kv"] = kv.cpu().contiguous()
                save_atomically(tensors, path)
            tensors = load_file(path)
            messages += [
                Message(tensors[f"{i}.ids"].tolist(), tensors[f"{i}.kv"]) for i in range(len(shard))
            ]
            self._progress.update(task, completed=len(messages))
            log.info("The sharer has done %d of %d rows", len(messages), len(asks))
        return messages
