"""A whole audit. Each block's results are saved as it ends, so an interrupted one resumes."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from kvmeld.audit.cases import Dataset
from kvmeld.audit.conditions import Conditions
from kvmeld.audit.plan import SPLIT_TEST, AuditPlan
from kvmeld.audit.routing import calibrate
from kvmeld.audit.summary import Json, summarise
from kvmeld.audit.verdict import split_verdict
from kvmeld.methods.pair import Pair
from kvmeld_adapters.files import replacing
from kvmeld_adapters.meter import Meter

REPORT_FORMAT_VERSION = 1

_EXAMPLES = {  # each is shown where the first condition is right and the others wrong
    "Right only with its own message": ("matched", "deranged", "receiver_only"),
    "The sharer was wrong, and the pair right": ("matched", "sharer_only"),
    "The sharer was right, and the pair wrong": ("sharer_only", "matched"),
    "The receiver alone was right, and the pair wrong": ("receiver_only", "matched"),
}
_EXAMPLES_OF_EACH = 2
_SKIPPED = ("repeated", "too_long", "trained_on")


def identity(pair: Pair, plan: AuditPlan, datasets: Sequence[Dataset], dtype: str) -> Json:
    """Whatever would change a row's results."""
    weights, rows = hashlib.sha256(), hashlib.sha256()
    for link in [pair.bridge] if pair.bridge else pair.fusers:
        weights.update(link.adapter.config.model_dump_json().encode())
        for tensor in link.adapter.state_dict().values():
            weights.update(tensor.float().cpu().numpy().tobytes())
    for block in (block for dataset in datasets for block in dataset.blocks):
        rows.update(repr(block).encode())
    return plan.model_dump(mode="json", exclude={"wording", "route_tolerance"}) | {
        "format_version": REPORT_FORMAT_VERSION,
        "adapter": weights.hexdigest(),
        "models": [pair.sharer.fingerprint, pair.receiver.fingerprint, dtype],
        "data": rows.hexdigest(),
    }


def run_rows(
    conditions: Conditions, datasets: Sequence[Dataset], out: Path, meter: Meter
) -> list[list[Json]]:
    (out / "rows").mkdir(exist_ok=True)
    blocks = {
        out / "rows" / f"{number}-{index:04}.json": (number, block)
        for number, dataset in enumerate(datasets)
        for index, block in enumerate(dataset.blocks)
    }
    saved = {path: _read_block(path) for path in blocks}
    total = sum(len(block) for _, block in blocks.values())
    meter.begin("Auditing", total, sum(map(len, saved.values())))
    results: list[list[Json]] = [[] for _ in datasets]
    for path, (number, block) in blocks.items():
        if not saved[path]:
            text = json.dumps(conditions.run(block), ensure_ascii=False, indent=1)
            with replacing(path) as partial:
                partial.write_text(text, encoding="utf-8")
            meter.advance(len(block), datasets[number].name)
        results[number] += saved[path] or _read_block(path)
    return results


def _read_block(path: Path) -> list[Json]:
    """A block that is missing or damaged has no rows, and so is run again."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return []


def make_report(
    pair: Pair,
    plan: AuditPlan,
    datasets: Sequence[Dataset],
    results: list[list[Json]],
    command: str,
) -> Json:
    summaries: list[Json] = [
        {"name": dataset.name}
        | summarise(rows, plan.seed)
        | {"passed_over": {name: getattr(dataset, name) for name in _SKIPPED}}
        | {"examples": _examples(rows)}
        for dataset, rows in zip(datasets, results, strict=True)
    ]
    # The split test asks questions that its own dataset has asked, so it is judged apart.
    pooled = [row for rows in results for row in rows if row["task"] != SPLIT_TEST]
    overall = summaries[0] if len(pooled) == len(results[0]) else summarise(pooled, plan.seed)
    verdict = overall["verdict"]
    harmed = [s["name"] for s in summaries if "harmful" in s["verdict"]]
    if harmed and "harmful" not in verdict:
        verdict += f" On {', '.join(harmed)} the adapter is harmful."
    if split := [row for rows in results for row in rows if row["task"] == SPLIT_TEST]:
        verdict += f" {split_verdict(summarise(split, plan.seed))}"
    return {
        "format_version": REPORT_FORMAT_VERSION,
        "verdict": verdict,
        "adapter": pair.name,
        "method": pair.methods[0],
        "sharer": pair.sharer.name,
        "receiver": pair.receiver.name,
        "command": command,
        "settings": plan.model_dump(mode="json", exclude={"wording", "data"}),
        "datasets": summaries,
        "route": calibrate(pooled, plan.route_tolerance),
    }


def _examples(rows: list[Json]) -> list[Json]:
    shown: dict[int, Json] = {}
    for title, (right, *wrong) in _EXAMPLES.items():
        found = [
            index
            for index, outcomes in enumerate(row["conditions"] for row in rows)
            if index not in shown
            and outcomes[right]["correct"]
            and all(name in outcomes and not outcomes[name]["correct"] for name in wrong)
        ]
        shown |= {index: {"title": title} | rows[index] for index in found[:_EXAMPLES_OF_EACH]}
    return list(shown.values()) or [{"title": "The first row"} | rows[0]]
