"""The stages in turn: their schedules, replay, evaluation, and the choice of a snapshot."""

import logging
import math
import random
from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

from torch import Tensor

from kvmeld_adapters.errors import InputError
from kvmeld_adapters.meter import Meter
from kvmeld_adapters.training.curves import Curves
from kvmeld_adapters.training.learner import Example, Pool
from kvmeld_adapters.training.recipe import Recipe, Selection, Stage
from kvmeld_adapters.training.steps import Losses, Steps
from kvmeld_adapters.training.work import State, WorkFolder

log = logging.getLogger(__name__)

_CHECKPOINT_EVERY = 20


class Update(NamedTuple):
    source: str  # the stage whose objective and examples it takes
    batch: list[Example]
    rate: float
    evaluates: bool


def count_updates(stage: Stage, examples: int) -> int:
    if stage.epochs is None:
        return stage.updates
    own_share = 1 - 1 / stage.replay_every if stage.replay_every else 1
    return min(stage.updates, math.ceil(stage.epochs * examples / stage.batch_size / own_share))


def schedule(recipe: Recipe, name: str, pools: dict[str, Pool]) -> Iterator[Update]:
    stage, rng = recipe.stages[name], random.Random(f"{recipe.seed} {name}")
    count, own = count_updates(stage, len(pools[name].taught)), 0
    replays = cycle(stage.replayed(pools))
    batches = {
        other: _batches(
            pool.taught,
            recipe.stages[other].batch_size
            if other == name
            else min(stage.batch_size, recipe.stages[other].batch_size),
            rng,
        )
        for other, pool in pools.items()
    }
    for number in range(1, count + 1):
        replaying = bool(stage.replay_every and number % stage.replay_every == 0)
        source = next(replays) if replaying else name
        own += not replaying
        due = bool(stage.evaluate_every and not replaying and own % stage.evaluate_every == 0)
        rising = number / max(stage.warmup * count, 1)
        falling = (count + 1 - number) / max(stage.decay * count, 1)
        yield Update(source, next(batches[source]), min(rising, 1, falling), due or number == count)


def _batches(examples: list[Example], size: int, rng: random.Random) -> Iterator[list[Example]]:
    while True:
        order = rng.sample(examples, len(examples))
        for start in range(0, max(len(order) - size + 1, 1), size):
            yield order[start : start + size]


def is_eligible(rule: Selection, before: Losses, now: Losses) -> bool:
    lead = before.alone - before.matched
    return (
        now.matched <= before.matched * (1 + rule.tolerance) + rule.slack
        and now.alone - now.matched >= lead - abs(lead) * rule.tolerance - rule.slack
    )


class Loop:
    def __init__(self, recipe: Recipe, steps: Steps, work: WorkFolder, meter: Meter) -> None:
        self._recipe, self._steps, self._work, self._meter = recipe, steps, work, meter
        self._learner, self._pools = steps.learner, steps.learner.pools
        self._evaluated: dict[str, Losses] = {}  # under the present weights
        self._counts = {
            name: count_updates(recipe.stages[name], len(pool.taught))
            for name, pool in self._pools.items()
        }

    def run(self) -> State:
        """Train from the checkpoint, if there is one."""
        if (state := self._work.restore(self._learner.module)) is None:
            self._learner.start()
            self._check_overfitting()
            self._work.save(state := State(), self._learner.module, None)
        elif state.update:
            log.info("Resuming after update %d", state.update)
        total, start = sum(self._counts.values()), 0
        with Curves(self._work.logs, state.points) as curves:
            self._meter.begin("Training", total, state.update)
            for name, count in self._counts.items():
                if state.update < start + count:
                    self._run_stage(name, state, state.update - start, curves)
                start += count
        return state

    def held_out_losses(self, name: str) -> Losses | None:
        if name not in self._evaluated and (examples := self._pools[name].held_out):
            self._evaluated[name] = self._steps.evaluate(self._recipe.stages[name], examples)
        return self._evaluated.get(name)

    def _run_stage(self, name: str, state: State, done: int, curves: Curves) -> None:
        recipe, stage, module = self._recipe, self._recipe.stages[name], self._learner.module
        optimizer = self._steps.optimizer(stage)
        if done:
            self._work.restore_optimizer(module, optimizer)
        else:
            state.best_loss = None
            state.reference = self._reconstruction() if stage.select else None
            state.best = self._snapshot() if stage.select else {}
        last = state.update - done + self._counts[name]
        for update in islice(schedule(recipe, name, self._pools), done, None):
            progress = state.update / max(sum(self._counts.values()) - 1, 1)
            self._learner.relax(progress, recipe.seed * 2**24 + state.update)
            source = recipe.stages[update.source]
            loss = self._steps.update(optimizer, update.rate, source, update.batch)
            state.update += 1
            self._evaluated.clear()
            curves.add(update.source, "training", state.update, loss)
            if update.evaluates:
                self._evaluate(name, state, curves)
            if state.update == last and stage.select and self._pools[name].held_out:
                if (kept := state.selected.get(name)) != last:
                    module.load_state_dict(state.best)
                    self._evaluated.clear()
                log.info("%s keeps %s", name, f"update {kept}" if kept else "its first weights")
            if state.update == last or state.update % _CHECKPOINT_EVERY == 0:
                self._work.save(state, module, optimizer)
            self._meter.advance(1, f"{name}, loss {loss:.2f}")

    def _evaluate(self, name: str, state: State, curves: Curves) -> None:
        if not (losses := self.held_out_losses(name)):
            return
        log.info("%s, held-out loss: %.3f matched, %.3f deranged, %.3f alone", name, *losses)
        for series, loss in losses._asdict().items():
            curves.add(name, series, state.update, loss)
        rule = self._recipe.stages[name].select
        if not rule or (state.best_loss is not None and losses.matched >= state.best_loss):
            return
        now = self._reconstruction()
        if state.reference and now and not is_eligible(rule, state.reference, now):
            was = state.reference.matched
            log.info("Not eligible: reconstruction went from %.3f to %.3f", was, now.matched)
            return
        state.best, state.best_loss = self._snapshot(), losses.matched
        state.selected[name] = state.update

    def _reconstruction(self) -> Losses | None:
        name, stage = next(iter(self._recipe.stages.items()))
        return self.held_out_losses(name) if stage.objective == "reconstruction" else None

    def _snapshot(self) -> dict[str, Tensor]:
        return {k: v.to("cpu", copy=True) for k, v in self._learner.module.state_dict().items()}

    def _check_overfitting(self) -> None:
        """A few examples must be learnable from their messages. The weights are then put back."""
        if not (check := self._recipe.overfit_check):
            return
        name, stage = next(iter(self._recipe.stages.items()))
        examples, before = self._pools[name].taught[: check.examples], self._snapshot()
        optimizer = self._steps.optimizer(stage)
        self._meter.begin("Overfit check", check.updates)
        batches = _batches(examples, stage.batch_size, random.Random(self._recipe.seed))
        for number, batch in enumerate(islice(batches, check.updates)):
            self._learner.relax(number / check.updates, number)
            self._meter.advance(1, f"loss {self._steps.update(optimizer, 1, stage, batch):.2f}")
        matched, *controls = self._steps.evaluate(stage, examples)
        found = f"{matched:.2f} matched, {controls[0]:.2f} deranged, {controls[1]:.2f} alone"
        if matched > (1 - check.gain) * min(controls):
            raise InputError(
                f"the overfit check failed, with losses of {found}: the receiver does not learn "
                "to read these messages. Check the layers, the learning rates and the data"
            )
        log.info("The overfit check passed: %s", found)
        self._learner.module.load_state_dict(before)
