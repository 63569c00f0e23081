"""The threshold for `route`: chosen on half of the rows, and judged on the other half."""

from collections.abc import Sequence

import numpy as np

from kvmeld.audit.summary import Json, column

_NEVER_CONFIDENT = 0.001  # above any log-probability
_LEAST_ROWS = 16
_CURVE_POINTS = 41


def calibrate(rows: Sequence[Json], tolerance: float) -> Json | None:
    """Take the fewest sharer calls that score within `tolerance` points of the best threshold.

    Rows with private evidence are left out: `route` always sends those to the sharer.
    """
    rows = [row for row in rows if not (row.get("kind") == "evidence" and row["sharer_prompt"])]
    if len(rows) < _LEAST_ROWS:
        return None
    chosen_on, judged_on = rows[::2], rows[1::2]
    candidates = np.array([*sorted({row["confidence"] for row in chosen_on}), _NEVER_CONFIDENT])
    _, scores = _outcomes(chosen_on, candidates)
    threshold = float(candidates[np.argmax(scores >= scores.max() - tolerance)])
    shown = np.quantile([row["confidence"] for row in judged_on], np.linspace(0, 1, _CURVE_POINTS))
    thresholds = np.array([threshold, *shown, _NEVER_CONFIDENT])
    points = [
        {"threshold": float(t), "sharer_calls": float(calls), "score": float(score)}
        for t, calls, score in zip(thresholds, *_outcomes(judged_on, thresholds), strict=True)
    ]
    sizes = {"calibration_rows": len(chosen_on), "test_rows": len(judged_on)}
    return points[0] | sizes | {"curve": points[1:]}


def _outcomes(rows: Sequence[Json], thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each threshold: the percentage of rows that escalate, and the score."""
    rows = sorted(rows, key=lambda row: row["confidence"])
    alone, helped = column(rows, "receiver_only"), column(rows, "matched")
    escalated = np.searchsorted([row["confidence"] for row in rows], thresholds)
    gained = np.concatenate([[0], (helped - alone).cumsum()])[escalated]
    return 100 * escalated / len(rows), 100 * (alone.sum() + gained) / len(rows)
