"""`kvmeld analyze`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kvmeld.cli import options
from kvmeld.settings import load_settings
from kvmeld_adapters.errors import InputError


def analyze(
    adapter: options.Adapter,
    data: options.Data,
    out: Annotated[Path, Option(help="The folder for analysis.html and analysis.json.")],
    limit: Annotated[int, Option(min=2, help="Multiple-choice rows, drawn at random.")] = 100,
    shots: Annotated[int, Option(min=1, help="Worked examples, for cache enrichment.")] = 3,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Draws the rows.")] = 0,
    sharer: options.Model = None,
    receiver: options.Model = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Run the Cache-to-Cache paper's studies on a fuser and its two models."""
    if taken := list(out.glob("analysis.*")):
        raise InputError(f"{taken[0]} already exists: remove it, or choose another --out")
    (entry,) = load_settings(None, adapter=adapter, sharer=sharer, receiver=receiver).models

    from kvmeld.audit.plan import AuditPlan
    from kvmeld.audit.studies.run import analyze as run
    from kvmeld.console import progress
    from kvmeld_adapters.meter import Meter
    from kvmeld_adapters.models import pick_device, pick_dtype

    plan = AuditPlan(data=data or [], limit=limit + shots, seed=seed, max_draft_tokens=1)
    where = pick_device(device)
    with progress() as bars:
        run(entry, plan, shots, out, where, pick_dtype(dtype, where), Meter(bars))
    print(f"The analysis is {out / 'analysis.html'}")
