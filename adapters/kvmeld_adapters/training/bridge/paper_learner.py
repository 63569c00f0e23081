"""Training the paper's form."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kvmeld_adapters.draft_kv.paper import PaperBridge
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.bridge import warm_start
from kvmeld_adapters.training.bridge.learner import FIT_ROWS, BridgeLearner
from kvmeld_adapters.training.bridge.prepare import Prepared, chunks
from kvmeld_adapters.training.learner import Example
from kvmeld_kernels.side import SideMemory


class Scaled(nn.Module):
    """A bridge whose maps learn on features of unit size, which one learning rate suits."""

    scale: Tensor  # [sharer layers, 2, 1, heads, head_dim]

    def __init__(self, bridge: PaperBridge, sharer: LanguageModel) -> None:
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


class PaperLearner(BridgeLearner):
    def __init__(self, prepared: Prepared, bridge: PaperBridge) -> None:
        super().__init__(prepared)
        self._bridge = bridge
        self.module = self._scaled = Scaled(bridge, prepared.sharer).to(prepared.setting.device)

    def start(self) -> None:
        prepared, bridge, recipe = self._prepared, self._bridge, self._prepared.recipe
        if (how := recipe.bridge.warm_start) is None:
            if not recipe.start_from:
                bound = (6 / sum(bridge.weight.shape[-2:])) ** 0.5  # Xavier
                for name, parameter in bridge.named_parameters():
                    if name != "gate_logit":
                        nn.init.uniform_(parameter, -bound, bound)
            return
        if not recipe.start_from:
            runs = chunks(prepared.vocabulary(), 8)
            vocabulary = (message for asks in runs for message in prepared.store.get(asks, [0]))
            warm_start.fit(bridge, self._receiver, self._warm_start_batches(), vocabulary, how)
        squares, tokens = torch.zeros_like(self._scaled.scale), 0
        for batch in chunks(self._warm_start_examples()[:200], FIT_ROWS):
            for ids, kv in self._messages(batch):
                squares += kv.to(squares).square().sum(2, keepdim=True)
                tokens += len(ids)
        self._scaled.rescale((squares / tokens).sqrt().clamp(min=1e-6))

    def adapter(self) -> PaperBridge:
        self._scaled.rescale(torch.ones_like(self._scaled.scale))
        return self._bridge

    def _side_memories(self, batch: Sequence[Example]) -> list[SideMemory]:
        bridge, sides = self._bridge, []
        drafts, kvs = zip(*self._messages(batch), strict=True)
        kv = torch.cat(kvs, dim=2).div_(self._scaled.scale)
        memories = bridge.project(kv, [len(ids) for ids in drafts])
        for example, draft, memory in zip(batch, drafts, memories, strict=True):
            setup = example.setup
            if setup.paced_only:
                learns = memory.new_tensor(bridge.is_paced).bool()[:, None, None, None, None]
                memory = torch.where(learns, memory, memory.detach())
            side = bridge.side_memory(memory, draft, example.prompt, setup.prefix_tokens)
            sides.append(
                side if setup.paced else side._replace(pace=side.pace._replace(start=None))
            )
        return sides
