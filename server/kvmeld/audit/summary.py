"""From the rows' results to scores, gains with their intervals, and a verdict."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import bootstrap

from kvmeld.audit.plan import CONDITIONS
from kvmeld.audit.verdict import verdict

Json = dict[str, Any]

_RESAMPLES = 9999
_RESAMPLED_AT_ONCE = 100_000  # values
_LENGTHS = {"0-4k": (0, 4000), "4-8k": (4000, 8000), "8k+": (8000, np.inf)}  # LongBench's, in words
_HOLDERS = ("sharer", "receiver", "both", "neither")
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

    def by_part(parts: dict[str, list[Json]]) -> Json:
        return {
            name: {"rows": len(part), "scores": mean("score", 100, part)}
            for name, part in parts.items()
            if part
        }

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
    copied = [row["equals_draft"] for row in rows if "equals_draft" in row]
    summary["equal_to_draft"] = 100 * sum(copied) / len(copied) if copied else None
    summary["t2t_overflows"] = sum("t2t" not in row["conditions"] for row in rows)
    if "longbench" in metrics:
        summary["by_length"] = by_part(
            {k: [r for r in rows if a <= r["words"] < b] for k, (a, b) in _LENGTHS.items()}
        )
    if holders := by_part({k: [r for r in rows if r.get("holder") == k] for k in _HOLDERS}):
        summary["by_holder"] = holders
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
    rows = [row for row in rows if condition in row["conditions"]]
    ours, theirs = (column(rows, name, "correct") == 1 for name in (condition, "sharer_only"))
    tallies = {"corrected": ours & ~theirs, "sharer_wrong": ~theirs}
    tallies |= {"lost": ~ours & theirs, "sharer_right": theirs}
    return {name: int(flags.sum()) for name, flags in tallies.items()}
