"""A bridge's side of the training loop."""

import logging
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from kvmeld_adapters.cache import Entry
from kvmeld_adapters.checkpoints.load import check_fit, load_adapter
from kvmeld_adapters.config import BridgeConfig
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.messages import Ask, Message, MessageStore
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.bridge import warm_start
from kvmeld_adapters.training.bridge.examples import Examples, Setup
from kvmeld_adapters.training.bridge.layers import choose_layers
from kvmeld_adapters.training.deck import Deck
from kvmeld_adapters.training.estimate import announce, training_bytes
from kvmeld_adapters.training.learner import Example, Pool, target_losses, with_donors
from kvmeld_adapters.training.recipe import Recipe, Stage
from kvmeld_adapters.training.setting import Setting
from kvmeld_kernels import dense

log = logging.getLogger(__name__)

T = TypeVar("T")

_SHARD_ROWS = 192  # that the engine is given at once
_FIT_ROWS = 16
_VOCABULARY_RUN = 256


def _chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class _Scaled(nn.Module):
    """A bridge whose maps learn on features of unit size, which one learning rate suits."""

    scale: Tensor  # [sharer layers, 2, 1, heads, head_dim]

    def __init__(self, bridge: Bridge, sharer: LanguageModel) -> None:
        super().__init__()
        self.bridge = bridge
        self.register_buffer(
            "scale", torch.ones(len(bridge.sharer_layers), 2, 1, *sharer.shape[1:])
        )

    @torch.no_grad()
    def rescale(self, scale: Tensor) -> None:
        """Change the features' scale, and the maps to match."""
        bridge, change = self.bridge, (scale / self.scale).flatten(3)
        bridge.weight.data *= change[[bridge.source(layer) for layer in bridge.attending_layers]]
        if bridge.paced_layers:
            bridge.paced_weight.data *= change[[bridge.source(r) for r in bridge.paced_layers], 1]
        self.scale.copy_(scale)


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
        examples = Examples(recipe, deck.rows, sharer, receiver)
        hands = deck.deal(examples.objection)
        self._bridge = self._new_bridge()
        self._scaled = _Scaled(self._bridge, sharer).to(setting.device)
        self.module: nn.Module = self._scaled
        self._layers, self._lowest = self._bridge.sharer_layers, self._bridge.receiver_layers[0]
        self._store = MessageStore(
            lambda: setting.start_sharer(sharer), sharer, setting.dtype, setting.cache
        )
        asks = {
            name: [[examples.ask(recipe.stages[name], posed) for posed in part] for part in hand]
            for name, hand in hands.items()
        }
        said = self._run_sharer([ask for parts in asks.values() for part in parts for ask in part])
        self.pools: dict[str, Pool] = {}
        for name, stage in recipe.stages.items():
            if stage.objective == "pacing" and self._bridge.paced_layers:
                self.pools[name] = self._pacing(stage)
            if not (hand := hands.get(name)):
                continue
            parts = []
            for rows, own in zip(hand, asks[name], strict=True):
                built = [examples.build(stage, *p, said[p[1]]) for p in zip(rows, own, strict=True)]
                parts.append(with_donors(built, recipe.seed))
                if lost := built.count([]):
                    log.info(
                        "%s: passed over %d rows with an empty or unfinished draft", name, lost
                    )
            if not parts[0]:
                raise InputError(f"the sharer wrote nothing usable for the stage {name}")
            self.pools[name] = Pool(*parts)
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
            vocabulary = (
                m for a in _chunks(self._vocabulary(), 8) for m in self._store.get(a, [0])
            )
            batches = map(self._paired, _chunks(fitted, _FIT_ROWS))
            warm_start.fit(bridge, self._receiver, batches, vocabulary, how)
        squares, tokens = torch.zeros_like(self._scaled.scale), 0
        for batch in _chunks(fitted[:200], _FIT_ROWS):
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

    def _pacing(self, stage: Stage) -> Pool:
        names = [name for name in stage.replay or () if name in self.pools] or list(self.pools)[:1]
        setup = Setup(paced_only=True)
        taught, held_out = (
            [e._replace(setup=setup) for name in names for e in self.pools[name][part]]
            for part in (0, 1)
        )
        return Pool(taught, held_out)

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

    def _vocabulary(self) -> list[Ask]:
        """Every token, for the warm start of paced layers."""
        needed = self._bridge.paced_layers and self._recipe.bridge.warm_start
        size = min(len(model.tokenizer.hf) for model in self._models) if needed else 0
        return [Ask((), tuple(run)) for run in _chunks(range(size), _VOCABULARY_RUN)]

    def _new_bridge(self) -> Bridge:
        recipe, (sharer, receiver), plan = self._recipe, self._models, self._recipe.bridge
        earlier = load_adapter(recipe.start_from) if recipe.start_from else None
        if earlier is None:
            layer_map, paced = choose_layers(plan, sharer, receiver, self._setting)
        elif isinstance(earlier, Bridge):
            check_fit(earlier, sharer, receiver)
            layer_map, paced = earlier.config.layer_map, earlier.paced_layers
        else:
            raise InputError(f"this recipe trains a bridge, and {recipe.start_from} is not one")
        bridge = Bridge(
            BridgeConfig(
                sharer=sharer.spec,
                receiver=receiver.spec,
                layer_map=layer_map,
                paced_layers=paced or None,
                temperature=0,
                **plan.model_dump(
                    include={"source", "max_draft_tokens", "evidence_prompt", "answer_ratio"}
                ),
            )
        )
        if earlier:
            bridge.load_state_dict(earlier.state_dict())
        log.info("Receiver layers read sharer layers: %s", layer_map)
        return bridge

    def _run_sharer(self, asks: list[Ask]) -> dict[Ask, list[int]]:
        setting, (sharer, receiver), processes = (
            self._setting,
            self._models,
            self._setting.processes,
        )
        dtype, messages = setting.dtype, sum(len(a.forced or ()) + a.max_tokens for a in asks)
        every = messages + sum(len(ask.prompt) for ask in asks)
        upper = receiver.shape.layers - self._lowest
        announce(
            setting,
            memory=max(
                (weights := sharer.weight_bytes(dtype)) + max(weights, setting.engine_bytes),
                training_bytes(self._recipe, self._bridge, receiver, upper, dtype),
            ),
            disk=messages * sharer.kv_bytes(dtype, len(self._layers))
            + every * receiver.config.hidden_size * dtype.itemsize,
        )
        shards = [(part, [0]) for part in _chunks(self._vocabulary(), 32)]
        shards += [(part, self._layers) for part in _chunks(asks, _SHARD_ROWS)]
        own = shards[processes.process_index :: processes.num_processes]

        def size(part: Sequence[Ask], layers: list[int]) -> int:
            tokens = sum(len(a.prompt) + len(a.forced or ()) + a.max_tokens for a in part)
            return tokens * (max(layers) + 1) // (max(self._layers) + 1)

        setting.meter.begin("Running the sharer", sum(size(*shard) for shard in own))
        for shard in own:
            self._store.prepare(*shard)
            setting.meter.advance(size(*shard))
        processes.wait_for_everyone()
        said = [
            ids
            for part in _chunks(asks, _SHARD_ROWS)
            for ids in self._store.ids(part, self._layers)
        ]
        self._store.unload()
        return dict(zip(asks, said, strict=True))
