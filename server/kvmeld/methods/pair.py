"""What a request names as its `model`: a receiver, and the sharers linked to it by adapters."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Generic, Self, TypeVar

import torch

from kvmeld.request import ChatRequest, Method
from kvmeld.settings import AdapterEntry, ModelEntry
from kvmeld_adapters.c2c.alignment import Aligner
from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.chat import Messages, with_system
from kvmeld_adapters.checkpoints.fit import check_fit
from kvmeld_adapters.checkpoints.load import load_for_pair, locate
from kvmeld_adapters.checkpoints.scores import AuditScores, read_scores
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel, can_share_ids, download_model, open_model
from kvmeld_adapters.references import short_name

AdapterT = TypeVar("AdapterT", Bridge, Fuser)

_DRAFT_TOKENS = 256  # the default where no bridge has its own
_SPECULATION_RATIO = 4


@dataclass(frozen=True)
class Link(Generic[AdapterT]):
    name: str
    sharer: LanguageModel
    adapter: AdapterT


@dataclass(frozen=True)
class Pair:
    name: str
    receiver: LanguageModel
    sharers: list[LanguageModel]
    bridge: Link[Bridge] | None = None
    fusers: Sequence[Link[Fuser]] = ()  # each without its closed gates
    aligner: Aligner | None = None
    parallel: bool = False  # how several fusers combine
    audit: AuditScores | None = None
    draft_limit: int = sys.maxsize  # the operator's
    speculator: LanguageModel | None = None  # for the sharer's drafts
    folders: Sequence[Path] = ()  # where its adapters were read from

    @property
    def sharer(self) -> LanguageModel:
        """The one that drafts, or answers alone."""
        return self.sharers[0]

    @property
    def methods(self) -> list[Method]:
        """Its own comes first."""
        own: list[Method] = ["draft_kv"] if self.bridge else ["c2c", "t_c2c"] if self.fusers else []
        return [*own, "t2t", "route", "receiver_only", "sharer_only"]

    @property
    def max_draft_tokens(self) -> int:
        """The default."""
        own = self.bridge.adapter.config.max_draft_tokens if self.bridge else _DRAFT_TOKENS
        return min(own, self.draft_limit)

    @property
    def temperature(self) -> float | None:
        links = [self.bridge] if self.bridge else self.fusers
        return links[0].adapter.config.temperature if links else None

    def for_serving(self) -> Self:
        fusers = [replace(link, adapter=link.adapter.for_serving()) for link in self.fusers]
        return replace(self, fusers=fusers)

    def sharer_conversation(self, request: ChatRequest) -> Messages:
        if not request.sharer_messages:
            return request.conversation
        system = self.bridge.adapter.config.evidence_prompt if self.bridge else None
        return with_system([message.plain() for message in request.sharer_messages], system)


def can_speculate(pair: Pair) -> bool:
    """Whether the receiver reads and writes the sharer's tokens, and is small enough to pay."""
    sharer, receiver = pair.sharer, pair.receiver
    return (
        sharer.config.vocab_size == receiver.config.vocab_size
        and sharer.weight_bytes(torch.int8)
        >= _SPECULATION_RATIO * receiver.weight_bytes(torch.int8)
        and can_share_ids(sharer, receiver)
    )


def side_layers(pairs: Iterable[Pair]) -> dict[LanguageModel, set[int]]:
    """Every model in use, with the layers at which some bridge has it read a side memory."""
    layers: dict[LanguageModel, set[int]] = {}
    for pair in pairs:
        for model in (pair.receiver, *pair.sharers):
            layers.setdefault(model, set())
        if pair.bridge:
            layers[pair.receiver].update(pair.bridge.adapter.receiver_layers)
    return layers


def load_pairs(
    entries: list[ModelEntry], device: torch.device, dtype: torch.dtype, trust_code: bool = False
) -> list[Pair]:
    """Load the adapters and open their models: one copy of each, however it is spelled."""
    opened: dict[Path, LanguageModel] = {}

    @cache
    def model(reference: str) -> LanguageModel:
        source = download_model(reference, trust_code)
        if source.folder not in opened:
            opened[source.folder] = open_model(source)
        return opened[source.folder]

    pairs = []
    for entry in entries:
        try:
            pairs.append(_load_pair(entry, model, device, dtype))
        except InputError as error:
            raise InputError(f"model {entry.name}: {error}") from error
    return pairs


def _load_pair(
    entry: ModelEntry,
    model: Callable[[str], LanguageModel],
    device: torch.device,
    dtype: torch.dtype,
) -> Pair:
    def named(role: str, *references: str | None) -> LanguageModel:
        if not (reference := next(filter(None, references), None)):
            raise InputError(f"its adapter names no {role}: give one with --{role}")
        return model(reference)

    if not entry.adapters:
        return Pair(entry.name, named("receiver", entry.receiver), [named("sharer", entry.sharer)])
    adapters = [
        load_for_pair(item.path, item.sharer or entry.sharer, entry.receiver)
        for item in entry.adapters
    ]
    receivers = {named("receiver", entry.receiver, a.config.receiver.reference) for a in adapters}
    if len(receivers) > 1:
        raise InputError(f"its adapters are for {' and '.join(sorted(r.name for r in receivers))}")
    receiver, bridge, fusers, aligner = receivers.pop(), None, [], None
    for item, adapter in zip(entry.adapters, adapters, strict=True):
        sharer = named("sharer", item.sharer, entry.sharer, adapter.config.sharer.reference)
        check_fit(adapter, sharer, receiver)
        if isinstance(adapter, Bridge):
            bridge = Link(short_name(item.path), sharer, adapter.to(device, dtype))
        else:
            aligner = _aligner(item, adapter, sharer, receiver)
            fuser = adapter.without_closed_gates().to(device, dtype)
            fusers.append(Link(short_name(item.path), sharer, fuser))
        if len(adapters) > 1 and (bridge or aligner):
            raise InputError("several adapters must all be fusers without token alignment")
    sharers = [bridge.sharer] if bridge else [link.sharer for link in fusers]
    first = entry.adapters[0]
    folders = [locate(item.path) for item in entry.adapters]
    audit = None if adapters[1:] or first.alignment else read_scores(folders[0])
    if audit and (audit.sharer, audit.receiver) != (sharers[0].name, receiver.name):
        audit = None  # it was of other models
    parallel = entry.fusion == "parallel"
    return Pair(
        entry.name, receiver, sharers, bridge, fusers, aligner, parallel, audit, folders=folders
    )


def _aligner(
    item: AdapterEntry, fuser: Fuser, sharer: LanguageModel, receiver: LanguageModel
) -> Aligner | None:
    if (strategy := item.alignment or fuser.config.alignment) != "none":
        return Aligner(receiver.tokenizer, sharer.tokenizer, strategy)
    if not can_share_ids(sharer, receiver):
        raise InputError(
            f"{sharer.name} and {receiver.name} have different vocabularies, "
            "so their fuser needs an alignment: first or longest"
        )
    return None
