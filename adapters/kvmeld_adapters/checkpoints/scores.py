"""`audit.json`: what an audit found, kept beside an adapter for the server to use."""

from pathlib import Path

from pydantic import ValidationError

from kvmeld_adapters.config import Strict
from kvmeld_adapters.errors import InputError, explain

AUDIT = "audit.json"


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


def read_scores(folder: Path) -> AuditScores | None:
    if not (path := folder / AUDIT).is_file():
        return None
    try:
        return AuditScores.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error
