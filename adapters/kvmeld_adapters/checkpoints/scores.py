"""`audit.json`: what an audit found, kept beside an adapter for the server to use."""

import hashlib
import logging
from pathlib import Path

from pydantic import ValidationError

from kvmeld_adapters.checkpoints.layout import AUDIT, WEIGHTS
from kvmeld_adapters.config import Strict
from kvmeld_adapters.errors import InputError, explain

log = logging.getLogger(__name__)


class Gain(Strict):
    """In points, with a 95% interval."""

    value: float
    low: float
    high: float


class DatasetScores(Strict):
    name: str
    rows: int
    metric: str
    scores: dict[str, float | None]
    system_gain: Gain
    pairing_gain: Gain | None


class AuditScores(Strict):
    sharer: str
    receiver: str
    verdict: str
    route_threshold: float | None
    datasets: list[DatasetScores]
    weights_sha256: str | None = None  # of the weights that were audited


def weights_digest(folder: Path) -> str:
    with (folder / WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_scores(folder: Path) -> AuditScores | None:
    """None if there are none for the weights that are there now."""
    if not (path := folder / AUDIT).is_file():
        return None
    try:
        scores = AuditScores.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error
    if scores.weights_sha256 and scores.weights_sha256 != weights_digest(folder):
        log.warning("%s is of other weights, and is not used: audit again with --write-card", path)
        return None
    return scores
