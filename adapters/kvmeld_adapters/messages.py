"""A sharer's messages, for training and audits: made once by an engine, and kept on disk."""

import gc
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kvmeld_adapters.cache import DiskCache, Entry
from kvmeld_adapters.models import LanguageModel


class Ask(NamedTuple):
    prompt: tuple[int, ...]
    forced: tuple[int, ...] | None = None  # the message; None: the sharer drafts it
    max_tokens: int = 0  # of a draft


class Message(NamedTuple):
    ids: list[int]
    kv: Tensor  # [layers, 2, len(ids), heads, head_dim]


Sharer = Callable[[Sequence[Ask], list[int]], list[Message]]
"""Answers the asks together, with KV at the given layers and keys before RoPE."""


class MessageStore:
    """A draft is kept apart from its KV, so other layers or a full cache cost only a prefill."""

    def __init__(
        self,
        start: Callable[[], Sharer],
        sharer: LanguageModel,
        dtype: torch.dtype,
        disk: DiskCache,
    ) -> None:
        self._sharer, self._disk = cache(start), disk  # with all on disk, it is never loaded
        self._model = sharer.fingerprint, str(dtype)
        self._drafts: dict[Ask, tuple[int, ...]] = {}
        self.seconds: dict[Ask, float] = {}  # each draft's share of the batch that wrote it

    def ids(self, asks: Sequence[Ask], layers: list[int]) -> list[list[int]]:
        """The messages' tokens, drafting only those that are unknown."""
        self._compute([ask for ask in asks if self._known(ask).forced is None], layers)
        return [list(self._known(ask).forced or ()) for ask in asks]

    def prepare(self, asks: Sequence[Ask], layers: list[int]) -> None:
        """Put the messages on disk, as far as there is room."""
        if self._disk.full:
            self.ids(asks, layers)
        else:
            self._compute([ask for ask in asks if self._key(ask, layers) not in self._disk], layers)

    def get(self, asks: Sequence[Ask], layers: list[int]) -> list[Message]:
        stored = {ask: self._disk.get(self._key(ask, layers)) for ask in asks}
        fresh = self._compute([ask for ask in stored if stored[ask] is None], layers)
        return [
            Message(list(self._known(ask).forced or ()), (stored[ask] or fresh[ask])["kv"])
            for ask in asks
        ]

    def unload(self) -> None:
        self._sharer.cache_clear()
        gc.collect()  # a hooked model refers to itself
        torch.cuda.empty_cache()

    def _known(self, ask: Ask) -> Ask:
        """The ask with its draft forced, if that has been written."""
        if ask.forced is None and ask not in self._drafts:
            if (entry := self._disk.get((self._model, ask))) is None:
                return ask
            self._drafts[ask] = tuple(entry["ids"].tolist())
            self.seconds[ask] = float(entry.get("seconds", 0))
        return ask if ask.forced is not None else Ask(ask.prompt, self._drafts[ask])

    def _key(self, ask: Ask, layers: list[int]) -> object:
        return self._model, self._known(ask), layers

    def _compute(self, asks: list[Ask], layers: list[int]) -> dict[Ask, Entry]:
        if not (asks := list(dict.fromkeys(asks))):
            return {}
        sharer, began = self._sharer(), time.perf_counter()
        messages = sharer([self._known(ask) for ask in asks], layers)
        seconds = torch.tensor((time.perf_counter() - began) / len(asks))
        drafts: list[tuple[object, Entry]] = []
        for ask, message in zip(asks, messages, strict=True):
            if self._known(ask).forced is None:
                self._drafts[ask], self.seconds[ask] = tuple(message.ids), float(seconds)
                entry = {"ids": torch.tensor(message.ids).long(), "seconds": seconds}
                drafts.append(((self._model, ask), entry))
        states = {ask: {"kv": message.kv} for ask, message in zip(asks, messages, strict=True)}
        self._disk.put(drafts + [(self._key(ask, layers), kv) for ask, kv in states.items()])
        return states
