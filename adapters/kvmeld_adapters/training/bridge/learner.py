"""A bridge's side of the training loop."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kvmeld_adapters.cache import Entry
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.messages import Message
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.bridge import warm_start
from kvmeld_adapters.training.bridge.prepare import Prepared, chunks
from kvmeld_adapters.training.bridge.scaled import Scaled
from kvmeld_adapters.training.deck import Deck
from kvmeld_adapters.training.learner import Example, target_losses
from kvmeld_adapters.training.recipe import Recipe
from kvmeld_adapters.training.setting import Setting
from kvmeld_kernels import dense

_FIT_ROWS = 16


class BridgeLearner:
    """Implements `Learner`. Making one runs the sharer over all of the data."""

    def __init__(
        self,
        recipe: Recipe,
        deck: Deck,
        sharer: LanguageModel,
        receiver: LanguageModel,
        setting: Setting,
    ) -> None:
        self._recipe, self._setting, self._models = recipe, setting, (sharer, receiver)
        prepared = Prepared(recipe, deck, sharer, receiver, setting)
        self._bridge, self._store, self.pools = prepared.bridge, prepared.store, prepared.pools
        self._layers, self._lowest = self._bridge.sharer_layers, self._bridge.receiver_layers[0]
        self._vocabulary = prepared.vocabulary()
        self._scaled = Scaled(self._bridge, sharer).to(setting.device)
        self.module: nn.Module = self._scaled
        self._receiver = receiver.load_hooked(setting.device, setting.dtype)
        self._receiver_key = receiver.fingerprint, str(setting.dtype)

    def start(self) -> None:
        bridge, how = self._bridge, self._recipe.bridge.warm_start
        if how is None:
            if not self._recipe.start_from:
                bound = (6 / sum(bridge.weight.shape[-2:])) ** 0.5  # Xavier
                for name, parameter in bridge.named_parameters():
                    if name != "gate_logit":
                        nn.init.uniform_(parameter, -bound, bound)
            return
        fitted = next(iter(self.pools.values())).taught[: how.examples]
        if not self._recipe.start_from:
            self._setting.meter.begin("Warm start", len(fitted))
            vocabulary = (m for a in chunks(self._vocabulary, 8) for m in self._store.get(a, [0]))
            batches = map(self._paired, chunks(fitted, _FIT_ROWS))
            warm_start.fit(bridge, self._receiver, batches, vocabulary, how)
        squares, tokens = torch.zeros_like(self._scaled.scale), 0
        for batch in chunks(fitted[:200], _FIT_ROWS):
            for ids, kv in self._messages(batch):
                squares += kv.to(squares).square().sum(2, keepdim=True)
                tokens += len(ids)
        self._scaled.rescale((squares / tokens).sqrt().clamp(min=1e-6))

    def relax(self, progress: float | None, seed: int) -> None:
        """A bridge's gates are the same in training and in use."""

    def losses(self, batch: Sequence[Example]) -> Tensor:
        messages, scale = self._messages(batch), self._scaled.scale
        kv = torch.cat([message.kv.to(scale.device) for message in messages], dim=2)
        memories = self._bridge(kv.div_(scale)).split([len(m.ids) for m in messages], dim=2)
        items = []
        for example, item, (draft, _), memory in zip(
            batch, self._items(batch), messages, memories, strict=True
        ):
            prefix_tokens, paced, paced_only = example.setup
            if paced_only:
                learns = memory.new_tensor(self._bridge.is_paced).bool()[:, None, None, None, None]
                memory = torch.where(learns, memory, memory.detach())
            side = self._bridge.side_memory(memory, draft, example.prompt, prefix_tokens)
            shut = side._replace(pace=side.pace._replace(start=None))
            items.append(item._replace(side=side if paced else shut))
        return self._losses(batch, items)

    def losses_alone(self, batch: Sequence[Example]) -> Tensor:
        def compute(indices: list[int]) -> list[Entry]:
            part = [batch[i] for i in indices]
            return [{"loss": loss} for loss in self._losses(part, self._items(part))]

        keys = [(self._receiver_key, example.prompt, example.target) for example in batch]
        entries = self._setting.cache.fetch(keys, compute)
        return torch.stack([entry["loss"].to(self._setting.device) for entry in entries])

    def adapter(self) -> Bridge:
        self._scaled.rescale(torch.ones_like(self._scaled.scale))
        return self._bridge

    def _items(self, batch: Sequence[Example]) -> list[dense.Item]:
        """Each example as it enters the lowest bridged layer: up to there, nothing changes."""

        def compute(indices: list[int]) -> list[Entry]:
            items = [dense.Item(batch[i].ids) for i in indices]
            result = dense.forward(self._receiver, items, range(self._lowest))
            return [{"hidden": hidden} for hidden in result.hidden]

        keys = [(self._receiver_key, example.ids, self._lowest) for example in batch]
        return [
            dense.Item(e.ids, len(e.target), hidden=entry["hidden"].to(self._setting.device))
            for e, entry in zip(batch, self._setting.cache.fetch(keys, compute), strict=True)
        ]

    def _losses(self, batch: Sequence[Example], items: list[dense.Item]) -> Tensor:
        layers = range(self._lowest, self._receiver.shape.layers)
        return target_losses(self._receiver, batch, items, layers)

    def _messages(self, batch: Sequence[Example]) -> list[Message]:
        return self._store.get([example.message for example in batch], self._layers)

    def _paired(self, batch: Sequence[Example]) -> list[warm_start.Paired]:
        self._setting.meter.advance(len(batch))
        tokenizers = [model.tokenizer for model in self._models]
        return [
            (example, message, warm_start.same_tokens(message.ids, *tokenizers))
            for example, message in zip(batch, self._messages(batch), strict=True)
        ]
