"""Training the wide form."""

from collections.abc import Sequence

import torch

from kvmeld_adapters.draft_kv.wide import WideBridge
from kvmeld_adapters.training.bridge import wide_start
from kvmeld_adapters.training.bridge.learner import BridgeLearner
from kvmeld_adapters.training.bridge.prepare import Prepared
from kvmeld_adapters.training.learner import Example
from kvmeld_kernels.side import SideMemory


class WideLearner(BridgeLearner):
    def __init__(self, prepared: Prepared, bridge: WideBridge) -> None:
        super().__init__(prepared)
        self.module = self._bridge = bridge.to(prepared.setting.device)

    def start(self) -> None:
        recipe = self._prepared.recipe
        if not recipe.start_from:
            assert recipe.bridge.warm_start
            batches = self._warm_start_batches()
            wide_start.fit(self._bridge, self._receiver, batches, recipe.bridge.warm_start)

    def adapter(self) -> WideBridge:
        return self._bridge

    def _side_memories(self, batch: Sequence[Example]) -> list[SideMemory]:
        drafts, kvs = zip(*self._messages(batch), strict=True)
        memories = self._bridge.project(torch.cat(kvs, dim=2), [len(ids) for ids in drafts])
        return [
            self._bridge.side_memory(memory, draft, example.prompt, example.setup.prefix_tokens)
            for example, draft, memory in zip(batch, drafts, memories, strict=True)
        ]
