"""`kvmeld bench`."""

import asyncio
import json
import tempfile
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kvmeld.cli import options
from kvmeld.settings import EngineName
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.references import DEFAULT_ADAPTER

Model = Annotated[str | None, Option(help=f"{options.MODEL_HELP} Or random:qwen3-4b and the like.")]


class Baseline(StrEnum):
    plain = "plain"
    vllm = "vllm"
    none = "none"


def _numbers(meaning: str) -> Any:
    return Option(min=1, help=f"{meaning} May be repeated.")


def bench(
    adapter: Annotated[str | None, Argument(help=options.ADAPTER_HELP)] = None,
    method: Annotated[list[str] | None, Option(help="May be repeated.")] = None,
    sharer: Model = None,
    receiver: Model = None,
    prompt_tokens: Annotated[list[int] | None, _numbers("Default: 164.")] = None,
    concurrency: Annotated[list[int] | None, _numbers("Default: 1 and 16.")] = None,
    full: Annotated[
        bool, Option("--full", help="1, 16 and 64 requests, of 32, 164, 1,024 and 4,096 tokens.")
    ] = False,
    max_tokens: Annotated[int, Option(min=0, help="0 is 64 for c2c, and else 32.")] = 0,
    max_draft_tokens: Annotated[int, Option(min=1)] = 64,
    requests: Annotated[int, Option(min=1, help="The fewest in each case.")] = 3,
    beside: Annotated[
        list[Baseline] | None, Option(help="Default: plain, and vllm if it is installed.")
    ] = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    engine: Annotated[EngineName, Option(help="The server's.")] = "auto",
    no_speculation: Annotated[bool, Option("--no-speculation", help="The server's.")] = False,
    eager: Annotated[bool, Option("--eager", help="The server's.")] = False,
    probes: Annotated[
        bool, Option("--probes", help="Instead, time start-up, caching, stalls and overheads.")
    ] = False,
    plugin: Annotated[
        bool, Option("--plugin", help="Instead, time what the plugin adds to vLLM's step.")
    ] = False,
    limits: Annotated[
        bool,
        Option("--limits", help="Instead, time a stream beside the costliest requests allowed."),
    ] = False,
    audit: Annotated[
        str | None, Option(metavar="DATA", help="Instead, time an audit of 16 of these rows.")
    ] = None,
    out: Annotated[Path | None, Option("--json", help="Also write the figures here.")] = None,
    plot: Annotated[Path | None, Option(help="Also draw them here, as PNG, SVG or PDF.")] = None,
) -> None:
    """Time requests over HTTP beside plain transformers, stock vLLM and the hardware's limit.

    With no ADAPTER: a random fuser of width 1024 (SmolLM2 360M to 135M), then the bundled bridge.
    """
    if probes + plugin + limits + bool(audit) + bool(plot) > 1:
        raise InputError("give only one of --probes, --plugin, --limits, --audit and --plot")
    if limits and (adapter or method or sharer or receiver):
        raise InputError("--limits serves tiny models of its own: give no adapter, model or method")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot must end in .png, .svg or .pdf, not {plot.name}")
    if missing := [path for path in (out, plot) if path and not path.parent.is_dir()]:
        raise InputError(f"there is no folder {missing[0].parent}")

    from kvmeld.bench import report, shapes
    from kvmeld.bench.plain_audit import run_audits
    from kvmeld.bench.plugin_cost import run_plugin_cost
    from kvmeld.bench.probes import run_probes
    from kvmeld.bench.stalls import run_stalls
    from kvmeld.bench.suite import Plan, run_suite

    plan = Plan(
        [],
        prompt_tokens or ([32, 164, 1024, 4096] if full or probes else [164]),
        sorted(concurrency or ([1, 16, 64] if full else [1, 16])),
        *(max_tokens, max_draft_tokens, requests),
        [each.value for each in beside] if beside else None,
    )
    random = any((name or "").startswith(shapes.PREFIX) for name in (sharer, receiver))
    results: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch:
        sharer, receiver = (shapes.resolve(name, Path(scratch)) for name in (sharer, receiver))
        common: dict[str, Any] = {
            "sharer": sharer,
            "receiver": receiver,
            "device": device,
            "dtype": dtype,
        }
        common |= {"engine": engine, "eager": eager, "no_speculation": no_speculation or random}
        adapter = adapter or (DEFAULT_ADAPTER if audit or plugin else None)
        workloads = _workloads(adapter, method or [], sharer, receiver, Path(scratch))
        if limits:
            results.append(asyncio.run(run_stalls(common, Path(scratch))))
            print(report.listing("The longest wait for a token", results[-1]), flush=True)
        for path, methods in () if limits else workloads:
            flags = common | {"adapter": path}
            if not (audit or plugin or probes):
                results += (rows := asyncio.run(run_suite(flags, plan._replace(methods=methods))))
                print(report.table(rows), flush=True)
                continue
            if audit:
                results.append(run_audits(flags, audit, max_draft_tokens))
            elif plugin:
                results.append(asyncio.run(run_plugin_cost(flags, requests)))
            else:
                results.append(asyncio.run(run_probes(flags, max(plan.prompt_tokens))))
            print(report.listing(Path(path).name, results[-1]), flush=True)
    if out:
        out.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    if plot:
        report.plot(results, plot)


def _workloads(
    adapter: str | None, methods: list[str], sharer: str | None, receiver: str | None, scratch: Path
) -> Iterator[tuple[str, list[str]]]:
    """Each adapter, with the methods to time on it."""
    from kvmeld.bench.workloads import random_bridge, random_fuser

    if adapter:
        yield adapter, methods
        return
    methods = methods or ["c2c", "draft_kv"]
    if fused := [method for method in methods if method in ("c2c", "t_c2c")]:
        yield random_fuser(scratch, sharer, receiver), fused
    if others := [method for method in methods if method not in fused]:
        own = sharer and receiver and random_bridge(scratch, sharer, receiver)
        yield own or DEFAULT_ADAPTER, others
