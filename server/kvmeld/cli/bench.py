"""`kvmeld bench`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from kvmeld.cli import options
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.references import DEFAULT_ADAPTER


def bench(
    adapter: Annotated[str | None, Argument(help=options.ADAPTER_HELP)] = None,
    method: Annotated[
        Literal["c2c", "draft_kv"] | None, Option(help="Only this of the default workloads.")
    ] = None,
    sharer: options.Model = None,
    receiver: options.Model = None,
    prompt_tokens: Annotated[int, Option(min=1)] = 164,
    max_tokens: Annotated[int, Option(min=0, help="0 is 64 for c2c, and 32 for draft_kv.")] = 0,
    max_draft_tokens: Annotated[int, Option(min=1)] = 64,
    requests: Annotated[int, Option(min=1)] = 3,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    out: Annotated[Path | None, Option("--json", help="Also write the figures here.")] = None,
) -> None:
    """Time requests over HTTP beside the plain transformers baseline.

    With no ADAPTER: a random fuser of width 1024 (SmolLM2 360M to 135M), then the bundled bridge.
    """
    if adapter and method:
        raise InputError("an adapter has one method: give ADAPTER or --method, not both")

    from kvmeld.bench.latency import compare
    from kvmeld.bench.workloads import C2C_RECEIVER, C2C_SHARER, Sizes, write_random_fuser

    given = {"sharer": sharer, "receiver": receiver, "device": device, "dtype": dtype}
    flags = {name: value for name, value in given.items() if value}
    sizes = Sizes(prompt_tokens, max_tokens, max_draft_tokens)
    with tempfile.TemporaryDirectory() as scratch:
        adapters = [] if method == "c2c" else [adapter or DEFAULT_ADAPTER]
        if not adapter and method != "draft_kv":
            fuser = Path(scratch, "random-fuser")
            write_random_fuser(fuser, sharer or C2C_SHARER, receiver or C2C_RECEIVER)
            adapters.insert(0, str(fuser))
        results = [compare({"adapter": path} | flags, sizes, requests) for path in adapters]
    for result in results:
        _show(result)
    if out:
        out.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


def _show(result: dict[str, Any]) -> None:
    ours = result["kvmeld"]
    print(
        "\n{method}: {sharer} -> {receiver}\n{prompt_tokens} tokens in, {max_tokens} out; "
        "{dtype} on {device}; medians of {requests}".format(**result)
    )
    print(f"{'':8}{'first token':>14}{'total':>12}{'draft tokens':>14}")
    for name in ("plain", "kvmeld"):
        row = "{first_token:>12.3f} s{total:>10.3f} s{draft_tokens:>14g}".format(**result[name])
        print(f"{name:8}{row}")
    first = result["plain"]["first_token"] / ours["first_token"]
    print(f"{'speed-up':8}{first:>12.2f} x{result['speedup']:>10.2f} x")
    print(
        "kvmeld by stage:",
        ", ".join(f"{k} {s * 1000:.1f} ms" for k, s in ours["stages"].items() if s),
    )
