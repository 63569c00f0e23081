"""A small model guesses a greedy job's next tokens, and the job's own model checks them at once.

The guesser runs as an ordinary sequence, its *shadow*, on the small model. The job never waits
for a shadow that has no pages, so the two models still cannot deadlock.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvmeld.engines.embedded.runner import Runner
from kvmeld.engines.embedded.scheduler import Sequence
from kvmeld.engines.interface import Job
from kvmeld_adapters.models import LanguageModel

GUESSES = 3
_MOST_JOBS = 3  # past this, batching uses the arithmetic better
_TRIAL_GUESSES, _LEAST_ACCEPTED = 24, 0.3


@dataclass
class _Shadow:
    runner: Runner
    sequence: Sequence

    @property
    def alive(self) -> bool:
        return self.sequence in self.runner.outputs


class Speculation:
    def __init__(self, runners: Mapping[LanguageModel, Runner]) -> None:
        self._runners = runners
        self._shadows: dict[Sequence, _Shadow] = {}

    def offer(self, runner: Runner) -> bool:
        """Give the runner's sequences their guesses. False: more are coming, so let it wait."""
        guesses = {}
        guessing = any(shadow.runner is runner for shadow in self._shadows.values())
        for target in runner.scheduler.running if self._shadows else ():
            shadow = self._shadows.get(target)
            if shadow and shadow.sequence in shadow.runner.scheduler.running:
                guesses[target] = shadow.sequence.tokens[len(target.tokens) :][:GUESSES]
                behind = len(shadow.sequence.tokens) - shadow.sequence.computed
                if len(guesses[target]) < GUESSES and behind <= GUESSES and not guessing:
                    return False
        runner.guesses = guesses
        return True

    def follow(self, runner: Runner) -> None:
        """After a step: start, correct or end each shadow."""
        jobs = sum(len(each.outputs) for each in self._runners.values()) - len(self._shadows)
        for target in [t for t in self._shadows if t not in self._runners[t.job.model].outputs]:
            self.drop(target)
        for target in list(runner.outputs) if jobs <= _MOST_JOBS or self._shadows else ():
            shadow, job = self._shadows.get(target), target.job
            if jobs > _MOST_JOBS or not _pays(target) or target not in runner.scheduler.running:
                self.drop(target)
            elif shadow and shadow.alive:
                shadow.sequence.rewind(target.tokens)
            elif job.speculator and job.sampling and not shadow:
                own = self._runners[job.speculator]
                endless = replace(job.sampling, max_tokens=2**62, stop_ids=frozenset())
                sequence = own.add(Job(job.speculator, target.tokens[:], endless, scope=job.scope))
                sequence.shared_end = min(sequence.shared_end, len(target.tokens))
                self._shadows[target] = _Shadow(own, sequence)

    def drop(self, target: Sequence) -> None:
        if shadow := self._shadows.pop(target, None):
            shadow.runner.remove(shadow.sequence)


def _pays(target: Sequence) -> bool:
    decoding = len(target.tokens) > len(target.job.ids) and not target.finish
    return decoding and (
        target.guessed < _TRIAL_GUESSES or target.accepted >= _LEAST_ACCEPTED * target.guessed
    )
