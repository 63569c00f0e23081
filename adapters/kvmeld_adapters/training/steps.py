"""One update, and one evaluation, shared out among the processes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch import Tensor

from kvmeld_adapters.training.learner import Example, Learner
from kvmeld_adapters.training.recipe import Stage

_AT_THE_GATES_RATE = ("gate_logit", "null_key", "start_code")  # vectors, which must move far
# An example weighs as its target's length to this power. At 1, each token weighs alike.
_LENGTH_POWER = {"task": 0.0, "collaboration": 0.5}


class Losses(NamedTuple):
    """Nats a target token."""

    matched: float
    deranged: float
    alone: float


class Steps:
    def __init__(self, learner: Learner, processes: PartialState, micro_batch_tokens: int) -> None:
        self.learner, self._processes, self._tokens = learner, processes, micro_batch_tokens
        self.parameters = [p for p in learner.module.parameters() if p.requires_grad]
        self._device = self.parameters[0].device

    def optimizer(self, stage: Stage) -> torch.optim.Optimizer:
        named = self.learner.module.named_parameters()
        gates = {id(p) for name, p in named if name.endswith(_AT_THE_GATES_RATE)}
        groups = [[p for p in self.parameters if (id(p) in gates) == gate] for gate in (0, 1)]
        peaks = stage.learning_rate, stage.gate_learning_rate
        return torch.optim.AdamW(
            [{"params": group, "peak": peak} for group, peak in zip(groups, peaks, strict=True)],
            weight_decay=stage.weight_decay,
            fused=True,
        )

    def update(
        self, optimizer: torch.optim.Optimizer, rate: float, stage: Stage, batch: list[Example]
    ) -> float:
        """Take one step on `stage`'s objective at `rate` times the peaks. Return the loss."""
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)
        total = torch.zeros((), device=self._device)
        for part in self._parts(batch):
            weights = self._weights(stage, part, batch)
            loss = (self.learner.losses(part) * weights).sum()
            loss.backward()
            total += loss.detach()
            if stage.objective == "task" and stage.guard:
                harm = self.learner.losses([e.deranged() for e in part])
                harm = (harm - self.learner.losses_alone(part)) / self._lengths(part)
                (stage.guard * (harm - stage.guard_margin).relu().sum() / len(batch)).backward()
        if self._processes.num_processes > 1:
            for parameter in self.parameters:
                parameter.grad = reduce(parameter.grad, "sum")
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, error_if_nonfinite=True)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * rate
        optimizer.step()
        return float(reduce(total, "sum"))

    @torch.no_grad()
    def evaluate(self, stage: Stage, examples: list[Example]) -> Losses:
        learner, total = self.learner, torch.zeros(3, device=self._device)
        learner.relax(None, 0)
        for part in self._parts(examples):
            deranged = learner.losses([e.deranged() for e in part])
            losses = torch.stack([learner.losses(part), deranged, learner.losses_alone(part)])
            total += losses @ self._weights(stage, part, examples)
        return Losses(*reduce(total, "sum").tolist())

    def _lengths(self, examples: Sequence[Example]) -> Tensor:
        return torch.tensor([float(len(e.target)) for e in examples], device=self._device)

    def _weights(self, stage: Stage, part: list[Example], whole: list[Example]) -> Tensor:
        """The weight of each of an example's tokens. All the tokens' weights sum to 1."""
        power = _LENGTH_POWER.get(stage.objective, 1)
        return self._lengths(part) ** (power - 1) / (self._lengths(whole) ** power).sum()

    def _parts(self, examples: list[Example]) -> Iterator[list[Example]]:
        """This process's share, in micro-batches of similar lengths."""
        ordered = sorted(examples, key=lambda e: len(e.ids))
        own = ordered[self._processes.process_index :: self._processes.num_processes]
        parts = micro_batches(own, self._tokens)
        return (sorted(part, key=lambda e: len(e.target)) for part in parts)


def micro_batches(examples: Sequence[Example], tokens: int) -> Iterator[list[Example]]:
    """Consecutive examples, as many as fit in `tokens` when padded to the longest."""
    part: list[Example] = []
    for example in examples:
        if part and max(len(e.ids) for e in (*part, example)) * (len(part) + 1) > tokens:
            yield part
            part = []
        part.append(example)
    if part:
        yield part
