"""`trained_rows.txt`: a fingerprint of each row that an adapter was trained on, for audits."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from kvmeld_adapters.checkpoints.layout import TRAINED_ROWS
from kvmeld_adapters.data.row import Row, folded


def fingerprint(row: Row) -> str:
    """Of what the row asks, whatever its case, its punctuation and the order of its choices."""
    turns = [str(message["content"]) for message in row.history]
    parts = [row.question, *turns, *row.choices, *(p.text for p in row.evidence)]
    return hashlib.sha256("\n".join(sorted(map(folded, parts))).encode()).hexdigest()[:12]


def read_trained_rows(folder: Path) -> set[str]:
    path = folder / TRAINED_ROWS
    return set(path.read_text(encoding="utf-8-sig").split()) if path.is_file() else set()


def write_trained_rows(folder: Path, fingerprints: Iterable[str]) -> None:
    if lines := sorted(fingerprints):
        (folder / TRAINED_ROWS).write_text("\n".join(lines) + "\n", encoding="utf-8")
