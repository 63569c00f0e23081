"""Guesses at a job's next tokens, which the job's own model then checks in one step.

They are the tokens that the job expects, or else a small model's. That model runs an ordinary
sequence, the job's *shadow*. The job never waits for a shadow that has no pages, so the two
models still cannot deadlock.
"""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvmeld.engines.embedded.runner import Runner
from kvmeld.engines.embedded.scheduler import STEP_GUESSES, Sequence
from kvmeld.engines.interface import Job, Output
from kvmeld.engines.options import MOST_JOBS
from kvmeld_adapters.models import LanguageModel

MOST_GUESSES = 7  # for one job in one step
_LEAST_CHANCE = 0.25  # that a run of guesses is right, by the guesser, for another to pay
_TRIAL_GUESSES, _LEAST_ACCEPTED = 24, 0.2


@dataclass
class _Shadow:
    runner: Runner
    sequence: Sequence
    chance: float = 1.0

    def guesses(self, target: Sequence) -> list[int] | None:
        """None: it has more to add in its next step."""
        sequence, outputs = self.sequence, self.runner.outputs[self.sequence]
        while not outputs.empty():
            if isinstance(output := outputs.get_nowait(), Output):
                self.chance *= math.exp(output.logprob)
        wanted = min(MOST_GUESSES, target.job.most_tokens - len(target.tokens))
        guesses = sequence.tokens[len(target.tokens) :][:wanted]
        decoding = len(sequence.tokens) - sequence.computed <= MOST_GUESSES
        more = len(guesses) < wanted and self.chance >= _LEAST_CHANCE and decoding
        return None if more else guesses

    def restart(self, target: Sequence) -> None:
        self.sequence.rewind(target.tokens)
        self.runner.outputs[self.sequence], self.chance = asyncio.Queue(), 1.0


class Speculation:
    def __init__(self, runners: Mapping[LanguageModel, Runner]) -> None:
        self._runners = runners
        self._shadows: dict[Sequence, _Shadow] = {}

    def offer(self, runner: Runner) -> bool:
        """Give the runner's sequences their guesses. False: more are coming, so let it wait."""
        guesses, room = {}, STEP_GUESSES
        guessing = any(shadow.runner is runner for shadow in self._shadows.values())
        for target in runner.scheduler.running:
            shadow, own = self._shadows.get(target), _expected(target)
            if shadow and shadow.sequence in shadow.runner.scheduler.running:
                if (ready := shadow.guesses(target)) is None and not guessing:
                    return False
                own = ready or []
            guesses[target] = own[:room]
            room -= len(guesses[target])
        runner.guesses = guesses
        return True

    def follow(self, runner: Runner) -> None:
        """After a step: start, correct or end the shadow of each of the runner's jobs."""
        jobs = sum(len(each.outputs) for each in self._runners.values()) - len(self._shadows)
        running = set(runner.scheduler.running)
        for target in {*running, *self._shadows}:
            shadow, job = self._shadows.get(target), target.job
            if not (job.speculator and job.sampling and self._runners[job.model] is runner):
                continue
            if jobs > MOST_JOBS or not _pays(target) or target not in running:
                self.drop(target)
            elif not shadow:
                own = self._runners[job.speculator]
                endless = replace(job.sampling, max_tokens=2**62, stop_ids=frozenset())
                copy = Job(job.speculator, target.tokens[:], endless, top=0, scope=job.scope)
                sequence = own.add(copy)
                sequence.shared_end = min(sequence.shared_end, len(target.tokens))
                self._shadows[target] = _Shadow(own, sequence)
            elif shadow.sequence in shadow.runner.outputs:
                shadow.restart(target)

    def drop(self, target: Sequence) -> None:
        if shadow := self._shadows.pop(target, None):
            shadow.runner.remove(shadow.sequence)


def _expected(target: Sequence) -> list[int]:
    """The next tokens that a job expects, until one of them has been guessed wrongly."""
    job, count = target.job, len(target.tokens) - len(target.job.ids)
    if not (job.expected and count and job.sampling) or job.sampling.schema:
        return []
    in_step = (
        target.accepted == target.guessed and target.tokens[-1] in job.expected[count - 1 : count]
    )
    return list(job.expected[count : count + MOST_GUESSES]) if in_step else []


def _pays(target: Sequence) -> bool:
    decoding = len(target.tokens) > len(target.job.ids) and not target.finish
    return decoding and (
        target.guessed < _TRIAL_GUESSES or target.accepted >= _LEAST_ACCEPTED * target.guessed
    )
