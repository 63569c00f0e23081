"""Before a bridge learns: its shape, and the sharer's pass that gives the stages' examples."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from kvmeld_adapters.checkpoints.fit import check_fit
from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.checkpoints.native import make_bridge
from kvmeld_adapters.config import BridgeConfig
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.messages import Ask, MessageStore
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.bridge.examples import Examples
from kvmeld_adapters.training.bridge.layers import choose_layers, choose_wide_layers
from kvmeld_adapters.training.bridge.lessons import Lessons
from kvmeld_adapters.training.bridge.targets import Setup
from kvmeld_adapters.training.deck import Deck
from kvmeld_adapters.training.estimate import announce, training_bytes
from kvmeld_adapters.training.learner import Pool, with_donors
from kvmeld_adapters.training.recipe import Recipe, Stage
from kvmeld_adapters.training.setting import Setting

log = logging.getLogger(__name__)

T = TypeVar("T")

_SHARD_ROWS = 192  # that the engine is given at once
_VOCABULARY_RUN = 256


def chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Prepared:
    def __init__(
        self,
        recipe: Recipe,
        deck: Deck,
        sharer: LanguageModel,
        receiver: LanguageModel,
        setting: Setting,
    ) -> None:
        self.recipe, self.setting, self.sharer, self.receiver = recipe, setting, sharer, receiver
        examples = Examples(recipe, deck.rows, sharer, receiver)
        lessons = Lessons(recipe, deck.rows, sharer, receiver)

        def source(stage: Stage) -> Examples | Lessons:
            return lessons if stage.objective == "collaboration" else examples

        hands = deck.deal(lambda stage, posed: source(stage).objection(stage, posed))
        self.bridge = self._new_bridge()
        self._layers = self.bridge.sharer_layers
        self.store = MessageStore(
            lambda: setting.start_sharer(sharer), sharer, setting.dtype, setting.cache
        )
        asks = {
            name: [[source(stage).asks(stage, posed) for posed in part] for part in hands[name]]
            for name, stage in recipe.stages.items()
            if name in hands
        }
        by_row = (own for parts in asks.values() for part in parts for own in part)
        said = self._run_sharer([ask for own in by_row for ask in own])
        self.pools: dict[str, Pool] = {}
        for name, stage in recipe.stages.items():
            if stage.objective == "pacing" and self.bridge.paced_layers:
                self.pools[name] = self._pacing(stage)
            if not (hand := hands.get(name)):
                continue
            parts = []
            for rows, own in zip(hand, asks[name], strict=True):
                built = source(stage).build(stage, rows, own, said)
                parts.append(with_donors(built, recipe.seed))
                if lost := built.count([]):
                    log.info(
                        "%s: passed over %d rows with an empty or unfinished draft", name, lost
                    )
            if not parts[0]:
                raise InputError(f"the sharer wrote nothing usable for the stage {name}")
            self.pools[name] = Pool(*parts)

    def vocabulary(self) -> list[Ask]:
        """Every token, for the warm start of paced layers."""
        recipe = self.recipe
        needed = self.bridge.paced_layers and recipe.bridge.warm_start and not recipe.start_from
        size = min(len(m.tokenizer.hf) for m in (self.sharer, self.receiver)) if needed else 0
        return [Ask((), tuple(run)) for run in chunks(range(size), _VOCABULARY_RUN)]

    def _pacing(self, stage: Stage) -> Pool:
        names = stage.replayed(self.pools)
        setup = Setup(paced_only=True)
        taught, held_out = (
            [e._replace(setup=setup) for name in names for e in self.pools[name][part]]
            for part in (0, 1)
        )
        return Pool(taught, held_out)

    def _new_bridge(self) -> Bridge:
        recipe, sharer, receiver, plan = self.recipe, self.sharer, self.receiver, self.recipe.bridge
        earlier = load_adapter(recipe.start_from) if recipe.start_from else None
        form: dict[str, Any]
        if isinstance(earlier, Bridge):
            check_fit(earlier, sharer, receiver)
            form = earlier.config.model_dump(include={"layer_map", "paced_layers", "wide"})
        elif earlier:
            raise InputError(f"this recipe trains a bridge, and {recipe.start_from} is not one")
        elif plan.wide:
            form = {"wide": choose_wide_layers(plan.wide, sharer, receiver, self.setting)}
        else:
            layer_map, paced = choose_layers(plan, sharer, receiver, self.setting)
            form = {"layer_map": layer_map, "paced_layers": paced or None}
        form |= plan.model_dump(
            include={"source", "max_draft_tokens", "evidence_prompt", "answer_ratio"}
        )
        bridge = make_bridge(
            BridgeConfig(sharer=sharer.spec, receiver=receiver.spec, temperature=0, **form)
        )
        if earlier:
            bridge.load_state_dict(earlier.state_dict())
        log.info(
            "Receiver layers %s read sharer layers %s", bridge.receiver_layers, bridge.sharer_layers
        )
        return bridge

    def _run_sharer(self, asks: list[Ask]) -> dict[Ask, list[int]]:
        setting, sharer, receiver = self.setting, self.sharer, self.receiver
        processes = setting.processes
        dtype, messages = setting.dtype, sum(len(a.forced or ()) + a.max_tokens for a in asks)
        every = messages + sum(len(ask.prompt) for ask in asks)
        upper = receiver.shape.layers - self.bridge.receiver_layers[0]
        receiver_bytes = receiver.config.hidden_size * dtype.itemsize
        if self.bridge.config.wide:  # which keeps its prompts' KV, and about two for each draft
            receiver_bytes += receiver.kv_bytes(dtype, upper)
        announce(
            setting,
            memory=max(
                (weights := sharer.weight_bytes(dtype)) + max(weights, setting.engine_bytes),
                training_bytes(self.recipe, self.bridge, receiver, upper, dtype),
            ),
            disk=messages * sharer.kv_bytes(dtype, len(self._layers))
            + every * receiver_bytes * (1 + bool(self.bridge.config.wide)),
        )
        shards = [(part, [0]) for part in chunks(self.vocabulary(), 32)]
        by_length = sorted(asks, key=lambda ask: ask.max_tokens)  # so a shard's drafts end together
        shards += [(part, self._layers) for part in chunks(by_length, _SHARD_ROWS)]
        own = shards[processes.process_index :: processes.num_processes]

        def size(part: Sequence[Ask], layers: list[int]) -> int:
            tokens = sum(len(a.prompt) + len(a.forced or ()) + a.max_tokens for a in part)
            return tokens * (max(layers) + 1) // (max(self._layers) + 1)

        setting.meter.begin("Running the sharer", sum(size(*shard) for shard in own))
        for shard in own:
            self.store.prepare(*shard)
            setting.meter.advance(size(*shard))
        processes.wait_for_everyone()
        said = [
            ids for part in chunks(asks, _SHARD_ROWS) for ids in self.store.ids(part, self._layers)
        ]
        self.store.unload()
        return dict(zip(asks, said, strict=True))
