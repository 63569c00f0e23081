"""From the rows' results to scores, gains with their intervals, and a verdict."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import bootstrap

from kvmeld.audit.plan import CONDITIONS

Json = dict[str, Any]

_LEAST_ROWS = 8  # below this, a bootstrap's interval means little
_RESAMPLES = 9999
_RESAMPLED_AT_ONCE = 100_000  # values
_LENGTHS = {"0-4k": (0, 4000), "4-8k": (4000, 8000), "8k+": (8000, np.inf)}  # LongBench's, in words
_GAINS = {
    "system_gain": ("matched", "receiver_only"),
    "pairing_gain": ("matched", "deranged"),
    "mismatch_harm": ("receiver_only", "deranged"),
    "over_sharer": ("matched", "sharer_only"),
    "over_t2t": ("matched", "t2t"),
}


def column(rows: Sequence[Json], condition: str, field: str = "score") -> np.ndarray:
    """One value for each row, which is NaN where the row has none."""
    return np.array([r["conditions"].get(condition, {}).get(field, np.nan) for r in rows], float)


def summarise(rows: Sequence[Json], seed: int) -> Json:
    def mean(field: str, scale: float = 1, part: Sequence[Json] = rows) -> dict[str, float | None]:
        columns = {name: column(part, name, field) for name in CONDITIONS}
        known = {name: values[~np.isnan(values)] for name, values in columns.items()}
        return {name: scale * float(v.mean()) if len(v) else None for name, v in known.items()}

    def difference(first: str, second: str, field: str = "score") -> np.ndarray:
        return column(rows, first, field) - column(rows, second, field)

    def interval(
        above: np.ndarray, below: np.ndarray | None = None, scale: float = 100
    ) -> Json | None:
        return _interval(scale * above, np.ones_like(above) if below is None else below, seed)

    metrics = {row["conditions"]["matched"]["metric"] for row in rows}
    summary: Json = {"rows": len(rows), "metric": " and ".join(sorted(metrics))}
    summary["scores"] = mean("score", 100)
    summary |= {name: interval(difference(*pair)) for name, pair in _GAINS.items()}
    summary["retained_accuracy"] = interval(column(rows, "adapter_only"), column(rows, "matched"))
    summary["performance_gap_recovered"] = interval(
        difference("matched", "receiver_only"), difference("sharer_only", "receiver_only")
    )
    for field, scale in (("f1", 100), ("exact_match", 100), ("gold_loss", 1)):
        if (means := mean(field, scale))["matched"] is not None:
            summary[field] = means
    summary["deranged_loss_excess"] = interval(
        difference("deranged", "receiver_only", "gold_loss"), scale=1
    )
    summary["against_sharer"] = {name: _against_sharer(rows, name) for name in ("matched", "t2t")}
    costs = ("seconds", "prompt_tokens", "draft_tokens", "answer_tokens")
    summary["cost"] = {field: mean(field) for field in costs}
    if "longbench" in metrics:
        parts = {k: [r for r in rows if a <= r["words"] < b] for k, (a, b) in _LENGTHS.items()}
        summary["by_length"] = {
            name: {"rows": len(part), "scores": mean("score", 100, part)}
            for name, part in parts.items()
            if part
        }
    return summary | {"verdict": verdict(summary)}


def _interval(above: np.ndarray, below: np.ndarray, seed: int) -> Json | None:
    """A ratio of two means, with the 95% interval from resampling their rows together."""
    known = ~np.isnan(above + below)
    above, below = above[known], below[known]
    if not len(above) or below.mean() <= 0:
        return None
    value = low = high = float(above.mean() / below.mean())
    if len(above) > 1:
        means = bootstrap(
            (above, below),
            lambda a, b, axis: np.stack([a.mean(axis), b.mean(axis)]),
            n_resamples=_RESAMPLES,
            batch=max(_RESAMPLED_AT_ONCE // len(above), 1),
            paired=True,
            method="percentile",
            rng=np.random.default_rng(seed),
        ).bootstrap_distribution
        tops, bottoms = means[:, means[1] > 0]
        low, high = np.percentile(tops / bottoms, [2.5, 97.5]).tolist()
    return {"value": value, "low": low, "high": high}


def _against_sharer(rows: Sequence[Json], condition: str) -> dict[str, int]:
    ours, theirs = (column(rows, name, "correct") == 1 for name in (condition, "sharer_only"))
    tallies = {"corrected": ours & ~theirs, "sharer_wrong": ~theirs}
    tallies |= {"lost": ~ours & theirs, "sharer_right": theirs}
    return {name: int(flags.sum()) for name, flags in tallies.items()}


def verdict(summary: Json) -> str:
    system, pairing = summary["system_gain"], summary["pairing_gain"]
    if summary["rows"] < _LEAST_ROWS or not pairing:
        return f"Too few rows to tell: a verdict needs at least {_LEAST_ROWS}."
    if system["high"] < 0:
        return "The adapter is harmful: the receiver does better alone."
    if pairing["low"] <= 0:
        if system["low"] > 0:
            return "The gain does not depend on the sharer: another row's message does as well."
        return "There is no measurable gain, from the adapter or from the sharer's message."
    if system["low"] <= 0:
        return "The receiver uses the message, but is not measurably better than alone."
    if summary["over_sharer"]["low"] > 0:
        return "The receiver uses the message, and the pair beats both models."
    seconds = summary["cost"]["seconds"]
    quality = "better" if summary["over_sharer"]["high"] < 0 else "as good"
    cost = "and cheaper" if seconds["sharer_only"] <= seconds["matched"] else "though slower"
    return f"The receiver uses the message, but the sharer alone is {quality}, {cost}."
