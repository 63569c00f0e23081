"""`kvmeld audit`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Exit, Option

from kvmeld.cli import options
from kvmeld.environment import bound_kernel_caches
from kvmeld.settings import Dtype, EngineName, load_settings
from kvmeld_adapters.errors import InputError

_BELOW_THRESHOLD = 3  # 1 is an error, and 2 a mistyped command


def audit(
    context: Context,
    adapter: options.Adapter,
    out: Annotated[Path, Option(help="The folder for the report.")],
    data: options.Data = None,
    limit: Annotated[int | None, Option(help="Rows of each dataset, drawn at random.")] = None,
    recipe: Annotated[str, Option(help="A bundled audit or a YAML file.")] = "default",
    scoring: Annotated[
        Literal["logits", "generate"] | None, Option(help="Of multiple choice. Default: logits.")
    ] = None,
    max_draft_tokens: Annotated[int | None, Option(help="Default: 64, or more for math.")] = None,
    seed: Annotated[int | None, Option(help="Draws the rows and their donors.")] = None,
    assignments: options.Assignments = None,
    fail_under: Annotated[
        float | None, Option(help="Exit with 3 if a system or pairing gain is below these points.")
    ] = None,
    write_card: Annotated[
        bool, Option("--write-card", help="Save the scores and route's threshold in the adapter.")
    ] = False,
    sharer: options.Model = None,
    receiver: options.Model = None,
    config: Annotated[Path | None, Option(help="The server's settings, such as vLLM's.")] = None,
    engine: Annotated[EngineName | None, Option(help="What runs the models.")] = None,
    device: Annotated[str | None, Option(help=options.DEVICE_HELP)] = None,
    dtype: Annotated[Dtype | None, Option(help=options.DTYPE_HELP)] = None,
    eager: Annotated[bool | None, Option("--eager", help="Start sooner; decode slower.")] = None,
    cache_dir: options.CacheDir = None,
    cache_size: options.CacheSize = options.CACHE_SIZE,
) -> None:
    """Find out whether the receiver really uses the message. Repeat the command to resume."""
    bound_kernel_caches()

    from kvmeld.audit.plan import AuditPlan
    from kvmeld_adapters.data.load import load_rows
    from kvmeld_adapters.yaml_files import load_settings as load_plan

    flags = {"data": data, "limit": limit, "scoring": scoring, "seed": seed}
    flags["max_draft_tokens"] = max_draft_tokens
    plan = load_plan(AuditPlan, recipe, "audits", flags, assignments or ())
    models = {"adapter": adapter, "sharer": sharer, "receiver": receiver}
    settings = load_settings(
        config, **models, engine=engine, device=device, dtype=dtype, eager=eager
    )
    if write_card and not (Path(adapter) / "adapter_config.json").is_file():
        raise InputError("--write-card needs a folder in kvmeld's format: see `kvmeld convert`")
    rows = [load_rows(reference) for reference in plan.data]

    from kvmeld.audit import report as reports
    from kvmeld.audit.session import Workplace, audit_served
    from kvmeld.console import progress
    from kvmeld_adapters.meter import Meter

    cache, command = options.open_cache(cache_dir, cache_size), options.public_command(context)
    with progress() as bars:
        report = audit_served(settings, plan, rows, Workplace(out, cache, Meter(bars), command))
    reports.write_report(report, out)
    if write_card:
        reports.write_card(report, Path(adapter))
    reports.print_report(report)
    print(f"The report is {out / 'report.html'}")
    gains = (d[name] for d in report["datasets"] for name in ("system_gain", "pairing_gain"))
    if fail_under is not None and not all(g and g["value"] >= fail_under for g in gains):
        raise Exit(_BELOW_THRESHOLD)
