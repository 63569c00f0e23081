"""A bridge's side of the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.messages import Message
from kvmeld_adapters.training.bridge.prepare import Prepared, chunks
from kvmeld_adapters.training.bridge.receiver_states import ReceiverStates, States
from kvmeld_adapters.training.bridge.warm_start import Paired, same_tokens
from kvmeld_adapters.training.learner import Example
from kvmeld_adapters.training.steps import micro_batches
from kvmeld_kernels import dense
from kvmeld_kernels.side import SideMemory

FIT_ROWS = 16


class BridgeLearner(ABC):
    """Implements `Learner`, but for how each form of bridge starts and is held."""

    module: nn.Module

    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self.pools, bridge = prepared, prepared.pools, prepared.bridge
        setting, receiver = prepared.setting, prepared.receiver
        self._receiver = receiver.load_hooked(setting.device, setting.dtype)
        self._layers = range(bridge.receiver_layers[0], receiver.shape.layers)
        keeps_kv = bridge.config.wide is not None
        self._states = ReceiverStates(
            receiver, self._receiver, self._layers.start, keeps_kv, setting
        )
        self._run_receiver()

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def adapter(self) -> Bridge: ...

    @abstractmethod
    def _side_memories(self, batch: Sequence[Example]) -> list[SideMemory]: ...

    def relax(self, progress: float | None, seed: int) -> None:  # noqa: B027
        """A bridge's gates are the same in training and in use."""

    def losses(self, batch: Sequence[Example]) -> Tensor:
        states, items = self._states.get(batch), []
        for example, own, side in zip(batch, states, self._side_memories(batch), strict=True):
            start = side.pace.first_reader
            resume = own.kv[:, :, :start] if start else None
            keep = len(example.target)
            items.append(dense.Item(example.ids, keep, None, resume, side, own.hidden[start:]))
        return self._losses(
            batch, states, dense.forward(self._receiver, items, self._layers).logits
        )

    @torch.no_grad()
    def losses_alone(self, batch: Sequence[Example]) -> Tensor:
        states = self._states.get(batch)
        return self._losses(batch, states, self._states.logits([own.final for own in states]))

    def _losses(self, batch: Sequence[Example], states: list[States], logits: Tensor) -> Tensor:
        """Cross-entropy, or for a guarded token the KL divergence from the receiver alone."""
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        targets = torch.tensor([token for e in batch for token in e.target], device=logits.device)
        losses = F.nll_loss(logprobs, targets, reduction="none")
        guarded = [flag for example in batch for flag in _guarded(example)]
        if any(guarded):
            rows = torch.tensor(guarded, device=logits.device).nonzero()[:, 0]
            with torch.no_grad():
                alone = self._states.logits([torch.cat([own.final for own in states])[rows]])
                alone = alone.log_softmax(-1, dtype=torch.float32)
            divergence = F.kl_div(logprobs[rows], alone, reduction="none", log_target=True)
            losses = losses.index_copy(0, rows, divergence.sum(-1))
        return torch.stack([part.sum() for part in losses.split([len(e.target) for e in batch])])

    def _messages(self, batch: Sequence[Example]) -> list[Message]:
        asks, layers = [example.message for example in batch], self._prepared.bridge.sharer_layers
        cuts = (example.setup.cut for example in batch)
        return [
            Message(ids[:cut], kv[:, :, :cut].to(self._prepared.setting.device))
            for (ids, kv), cut in zip(self._prepared.store.get(asks, layers), cuts, strict=True)
        ]

    def _warm_start_examples(self) -> list[Example]:
        how = self._prepared.recipe.bridge.warm_start
        return next(iter(self.pools.values())).taught[: how.examples] if how else []

    def _warm_start_batches(self) -> Iterator[list[Paired]]:
        prepared, examples = self._prepared, self._warm_start_examples()
        prepared.setting.meter.begin("Warm start", len(examples))
        for batch in chunks(examples, FIT_ROWS):
            yield [
                (example, message, same_tokens(message.ids, prepared.sharer, prepared.receiver))
                for example, message in zip(batch, self._messages(batch), strict=True)
            ]
            prepared.setting.meter.advance(len(batch))

    def _run_receiver(self) -> None:
        """Fill the cache in large batches, as far as it has room."""
        setting, processes = self._prepared.setting, self._prepared.setting.processes
        every = [example for pool in self.pools.values() for part in pool for example in part]
        missing = self._states.missing(every[processes.process_index :: processes.num_processes])
        if missing:
            setting.meter.begin("Running the receiver", sum(len(e.ids) for e in missing))
        missing.sort(key=lambda example: len(example.ids))
        for batch in micro_batches(missing, self._prepared.recipe.micro_batch_tokens):
            if setting.cache.full:
                break
            self._states.get(batch)
            setting.meter.advance(sum(len(example.ids) for example in batch))
        processes.wait_for_everyone()


def _guarded(example: Example) -> list[bool]:
    start = example.setup.guarded_from
    return [start is not None and index >= start for index in range(len(example.target))]
