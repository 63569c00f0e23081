"""The gradient steps. Only the bridge learns; the loss flows through the frozen receiver."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from rich.progress import Progress
from torch import Tensor

from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.training.examples import Example
from kvmeld_adapters.training.recipe import Recipe, Stage
from kvmeld_adapters.training.storage import WorkFolder
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder

log = logging.getLogger(__name__)

_CHECKPOINT_EVERY = 20
_RAMP_UPDATES = 5
_EVALUATION_BATCH = 16


class Losses(NamedTuple):
    """Nats per target token."""

    matched: float
    deranged: float  # each example with the next one's message
    receiver_only: float


@dataclass
class Learner:
    bridge: Bridge  # its maps take KV divided by `scale`
    receiver: Decoder
    scale: Tensor

    def loss(self, batch: Sequence[Example], bridged: bool = True) -> Tensor:
        """The summed cross-entropy of the targets."""
        sequences = [e.prompt + e.target[:-1] for e in batch]
        keep: list[int] = []
        end = 0
        for example, ids in zip(batch, sequences, strict=True):
            end += len(ids)
            keep += range(end - len(example.target), end)
        layers, memories = [], ()
        if bridged:
            kv = torch.cat([e.kv for e in batch], dim=2).to(self.scale.device) / self.scale
            layers = self.bridge.receiver_layers
            memories = self.bridge(kv).split([e.kv.shape[2] for e in batch], dim=2)
        logits = dense.forward(self.receiver, sequences, keep, layers, memories)
        targets = torch.tensor([t for e in batch for t in e.target], device=logits.device)
        return F.cross_entropy(logits.float(), targets, reduction="sum")

    @torch.no_grad()
    def evaluate(self, examples: list[Example]) -> Losses:
        def mean(examples: list[Example], bridged: bool = True) -> float:
            starts = range(0, len(examples), _EVALUATION_BATCH)
            total = sum(self.loss(examples[i : i + _EVALUATION_BATCH], bridged) for i in starts)
            return float(total) / _target_tokens(examples)

        donors = examples[1:] + examples[:1]
        deranged = [e._replace(kv=donor.kv) for e, donor in zip(examples, donors, strict=True)]
        return Losses(mean(examples), mean(deranged), mean(examples, bridged=False))

    def train(
        self, recipe: Recipe, examples: list[list[Example]], work: WorkFolder, progress: Progress
    ) -> None:
        """Run every stage on its own `examples`, from the checkpoint if there is one."""
        maps, gates = {"params": [self.bridge.weight]}, {"params": [self.bridge.gate_logit]}
        optimizer = torch.optim.AdamW([maps, gates], weight_decay=0)
        done = work.restore(self.bridge, optimizer)
        total = sum(stage.updates for stage in recipe.stages)
        task = progress.add_task("Training", total=total, completed=done)
        for stage, rate, batch in islice(_schedule(recipe, examples), done, None):
            peaks = stage.learning_rate, stage.gate_learning_rate
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * rate
            loss = self.loss(batch) / _target_tokens(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.bridge.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.step()
            optimizer.zero_grad()
            done += 1
            if done % _CHECKPOINT_EVERY == 0:
                work.save(done, self.bridge, optimizer)
                log.info("Saved update %d of %d, with loss %.2f", done, total, loss.item())
            progress.update(
                task, advance=1, description=f"{stage.objective}, loss {loss.item():.2f}"
            )


def _target_tokens(examples: Sequence[Example]) -> int:
    return sum(len(example.target) for example in examples)


def _schedule(
    recipe: Recipe, examples: list[list[Example]]
) -> Iterator[tuple[Stage, float, list[Example]]]:
    """Each update's stage, share of the peak learning rate, and batch."""
    rng = random.Random(recipe.seed)
    for stage, own in zip(recipe.stages, examples, strict=True):
        batches, replay = (_batches(pool, stage.batch_size, rng) for pool in (own, examples[0]))
        for update in range(1, stage.updates + 1):
            rate = min(update / _RAMP_UPDATES, 1, 2 * (stage.updates + 1 - update) / stage.updates)
            replays = stage.replay_every and update % stage.replay_every == 0
            yield stage, rate, next(replay if replays else batches)


def _batches(examples: list[Example], size: int, rng: random.Random) -> Iterator[list[Example]]:
    while True:
        order = rng.sample(examples, len(examples))
        for start in range(0, max(len(order) - size + 1, 1), size):
            yield order[start : start + size]
