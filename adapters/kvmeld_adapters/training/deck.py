"""Deals rows to the stages: fresh ones while they last, and never one that is held out."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

from kvmeld_adapters.data.load import load_rows
from kvmeld_adapters.data.row import Kind, Row, folded
from kvmeld_adapters.data.wording import Posed, pose
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.training.recipe import Recipe, Stage

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 0.15  # of the rows that a stage finds

Objection = Callable[[Stage, Posed], str | None]
"""Why a stage cannot use a row, if it cannot. The text completes "rows with ..."."""


class Hand(NamedTuple):
    taught: list[Posed]
    held_out: list[Posed]


class Deck:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, rng = recipe, random.Random(recipe.seed)
        datasets = [load_rows(reference, recipe.max_rows) for reference in recipe.data]
        self.sizes = [len(rows) for rows in datasets]
        excluded = {folded(row.question) for data in recipe.exclude for row in load_rows(data)}
        turns = zip_longest(*(rng.sample(rows, len(rows)) for rows in datasets))
        unique = {repr(row): row for row in chain.from_iterable(turns) if row}
        self.rows = [
            r for r in unique.values() if not (excluded and folded(r.question) in excluded)
        ]
        if dropped := sum(self.sizes) - len(self.rows):
            log.info("Passed over %d repeated or excluded rows", dropped)
        self._taught: set[int] = set()
        self._held_out: set[int] = set()

    @property
    def taught_rows(self) -> list[Row]:
        return [self.rows[index] for index in self._taught]

    def deal(self, objection: Objection) -> dict[str, Hand]:
        """Each stage's rows. A later stage that finds none of its kinds is left out."""
        hands = {}
        for name, stage in self._recipe.stages.items():
            if not stage.rows:
                continue
            passed: Counter[str] = Counter()
            hand = self._deal(stage, objection, passed)
            why = "".join(f"; passed over {count} with {fault}" for fault, count in passed.items())
            if hand.taught:
                log.info("%s: %d rows, and %d held out%s", name, *map(len, hand), why)
                hands[name] = hand
            elif hands:
                log.warning("%s is left out: the data has no rows for it%s", name, why)
            else:
                raise InputError(f"the data has no rows for the stage {name}{why}")
        return hands

    def _deal(self, stage: Stage, objection: Objection, passed: Counter[str]) -> Hand:
        def usable(kind: Kind | None) -> Iterator[tuple[int, Posed]]:
            for index in sorted(range(len(self.rows)), key=self._taught.__contains__):
                if kind in (None, self.rows[index].kind) and index not in self._held_out:
                    posed = self._pose(self.rows[index], stage)
                    if fault := objection(stage, posed):
                        passed[fault] += 1
                    else:
                        yield index, posed

        shares: dict[Kind | None, float] = dict((stage.kinds or {}).items()) or {None: 1}
        piles, taken = {kind: usable(kind) for kind in shares}, Counter[Kind | None]()
        drawn: dict[int, Posed] = {}
        while piles and len(drawn) < stage.rows + stage.held_out:
            kind = min(piles, key=lambda kind: (taken[kind] + 1) / shares[kind])
            if card := next(piles[kind], None):
                drawn[card[0]] = card[1]
                taken[kind] += 1
            else:
                del piles[kind]
        fresh = [index for index in drawn if index not in self._taught]
        held = fresh[: min(stage.held_out, int(len(drawn) * _MOST_HELD_OUT))]
        self._held_out.update(held)
        taught = [index for index in drawn if index not in self._held_out][: stage.rows]
        self._taught.update(taught)
        return Hand([drawn[index] for index in taught], [drawn[index] for index in held])

    def _pose(self, row: Row, stage: Stage) -> Posed:
        recipe = self._recipe
        wording = random.Random(f"{recipe.seed} {row.question}").choice(recipe.wording[row.kind])
        if recipe.method == "c2c":  # both models read one prompt
            return pose(row, wording.model_copy(update={"sharer": None}), "both", recipe.seed)
        return pose(row, wording, stage.evidence, recipe.seed)
