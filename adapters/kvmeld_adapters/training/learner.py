"""What a method gives the training loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvmeld_adapters.checkpoints.native import Adapter
from kvmeld_adapters.data.derangement import derangement
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder


class Example(NamedTuple):
    prompt: list[int]  # the receiver's, with the answer's prefix
    target: list[int]
    setup: Any  # what else the method needs on the receiver's side
    message: Any  # and on the sharer's
    donor: Any = None  # another row's `message`

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.target[:-1]

    def deranged(self) -> "Example":
        return self._replace(message=self.donor)


class Pool(NamedTuple):
    taught: list[Example]
    held_out: list[Example]


def with_donors(rows: Sequence[list[Example]], seed: int) -> list[Example]:
    """Flatten each row's examples, giving them one fixed other row's message."""
    rows = [examples for examples in rows if examples]
    return [
        example._replace(donor=rows[donor][0].message)
        for examples, donor in zip(rows, derangement(len(rows), seed), strict=True)
        for example in examples
    ]


class Learner(Protocol):
    """Only `module` learns. Losses are each example's sum over its target, in nats."""

    module: nn.Module
    pools: dict[str, Pool]  # by stage

    def start(self) -> None:
        """Set the weights that a new run begins with."""

    def relax(self, progress: float | None, seed: int) -> None:
        """Prepare for an update that is `progress` through the run, or, with None, to evaluate."""

    def losses(self, batch: Sequence[Example]) -> Tensor: ...

    def losses_alone(self, batch: Sequence[Example]) -> Tensor:
        """With no message."""

    def adapter(self) -> Adapter:
        """The result, as it is served."""


def target_losses(
    receiver: Decoder,
    batch: Sequence[Example],
    items: Sequence[dense.Item],
) -> Tensor:
    logits = dense.forward(receiver, items).logits
    targets = torch.tensor([token for e in batch for token in e.target], device=logits.device)
    losses = F.cross_entropy(logits, targets, reduction="none").float()
    return torch.stack([part.sum() for part in losses.split([len(e.target) for e in batch])])
