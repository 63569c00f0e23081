"""A whole audit. Each block's results are saved as it ends, so an interrupted one resumes."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from kvmeld.audit.cases import Dataset
from kvmeld.audit.conditions import Conditions
from kvmeld.audit.plan import AuditPlan
from kvmeld.audit.routing import calibrate
from kvmeld.audit.summary import Json, summarise
from kvmeld.methods.pair import Pair
from kvmeld_adapters.files import replacing
from kvmeld_adapters.meter import Meter

REPORT_FORMAT_VERSION = 1

_EXAMPLES = {  # each is shown where the first condition is right and the second wrong
    "Right only with its own message": ("matched", "deranged"),
    "The sharer was wrong, and the pair right": ("matched", "sharer_only"),
    "The sharer was right, and the pair wrong": ("sharer_only", "matched"),
    "The receiver alone was right, and the pair wrong": ("receiver_only", "matched"),
}
_EXAMPLES_OF_EACH = 2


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
    sizes = {path: len(block) for path, (_, block) in blocks.items()}
    meter.begin("Auditing", sum(sizes.values()), sum(sizes[p] for p in sizes if p.exists()))
    results: list[list[Json]] = [[] for _ in datasets]
    for path, (number, block) in blocks.items():
        if not path.exists():
            text = json.dumps(conditions.run(block), ensure_ascii=False, indent=1)
            with replacing(path) as partial:
                partial.write_text(text, encoding="utf-8")
            meter.advance(len(block), datasets[number].name)
        results[number] += json.loads(path.read_text(encoding="utf-8"))
    return results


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
        | {"passed_over": {"repeated": dataset.repeated, "too_long": dataset.too_long}}
        | {"examples": _examples(rows)}
        for dataset, rows in zip(datasets, results, strict=True)
    ]
    pooled = [row for rows in results for row in rows]
    verdict = (summarise(pooled, plan.seed) if results[1:] else summaries[0])["verdict"]
    harmed = [s["name"] for s in summaries if "harmful" in s["verdict"]]
    if harmed and "harmful" not in verdict:
        verdict += f" On {', '.join(harmed)} the adapter is harmful."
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
    for title, (right, wrong) in _EXAMPLES.items():
        found = [
            index
            for index, outcomes in enumerate(row["conditions"] for row in rows)
            if index not in shown
            and outcomes[right]["correct"]
            and not outcomes.get(wrong, {"correct": True})["correct"]
        ]
        shown |= {index: {"title": title} | rows[index] for index in found[:_EXAMPLES_OF_EACH]}
    return list(shown.values()) or [{"title": "The first row"} | rows[0]]
