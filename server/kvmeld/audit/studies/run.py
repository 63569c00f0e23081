"""All of the studies, on one set of multiple-choice rows."""

from pathlib import Path

import torch

from kvmeld.audit.cases import make_dataset
from kvmeld.audit.pages import write_page
from kvmeld.audit.plan import AuditPlan
from kvmeld.audit.studies import plots
from kvmeld.audit.studies.enrichment import as_turns, enrichment
from kvmeld.audit.studies.fusion import fusion
from kvmeld.audit.studies.transformation import transformation
from kvmeld.methods.pair import load_pairs
from kvmeld.settings import ModelEntry
from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.checkpoints.load import load_for_pair
from kvmeld_adapters.data.load import load_rows
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.meter import Meter


def analyze(
    entry: ModelEntry,
    plan: AuditPlan,
    shots: int,
    out: Path,
    device: torch.device,
    dtype: torch.dtype,
    meter: Meter,
) -> None:
    """`plan.limit` counts the worked examples too."""
    item = entry.adapters[0]
    fuser = load_for_pair(item.path, item.sharer, entry.receiver)  # with its closed gates
    if not isinstance(fuser, Fuser):
        raise InputError(f"these studies are of fusers, and {item.path} is a bridge")
    rows = [row for data in plan.data for row in load_rows(data) if row.kind == "choice"]
    (pair,) = load_pairs([entry], device, dtype)
    cases = []
    if rows:
        share = shots + 1  # of the context, for each question
        dataset = make_dataset(
            "the data", rows, plan, pair, lambda m: m.config.max_position_embeddings // share
        )
        cases = [case for block in dataset.blocks for case in block]
    if len(cases) < shots + 2:
        raise InputError(
            f"the studies need {shots + 2} multiple-choice rows, and found {len(cases)}"
        )
    sharer, receiver = (model.load_hooked(device, dtype) for model in (pair.sharer, pair.receiver))
    worked, cases = as_turns(cases[:shots]), cases[shots:]
    with torch.no_grad():
        results, last_layers = fusion(pair, fuser.to(device, dtype), sharer, receiver, cases, meter)
        results["enrichment"] = enrichment(pair.receiver, receiver, cases, worked, meter)
    results["transformation"] = transformation(last_layers, plan.seed)
    about = {"adapter": pair.name, "sharer": pair.sharer.name, "receiver": pair.receiver.name}
    out.mkdir(parents=True, exist_ok=True)
    write_page(out, "analysis", about | {"rows": len(cases), "shots": shots} | results, plots=plots)
