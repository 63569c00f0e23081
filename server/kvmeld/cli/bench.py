"""`kvmeld bench`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from kvmeld.cli import options
from kvmeld.settings import EngineName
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
    max_draft_tokens: Annotated[int, Option(min=0, help="0 is 64, or 80 beside vLLM.")] = 0,
    requests: Annotated[int, Option(min=1)] = 3,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    engine: Annotated[EngineName, Option(help="The server's.")] = "auto",
    beside: Annotated[
        Literal["plain", "vllm"], Option(help="vllm: a fixed workload, beside stock vLLM.")
    ] = "plain",
    audit: Annotated[
        str | None, Option(metavar="DATA", help="Instead, time an audit of 16 of these rows.")
    ] = None,
    out: Annotated[Path | None, Option("--json", help="Also write the figures here.")] = None,
) -> None:
    """Time requests over HTTP beside the plain transformers baseline.

    With no ADAPTER: a random fuser of width 1024 (SmolLM2 360M to 135M), then the bundled bridge.
    """
    if adapter and method:
        raise InputError("an adapter has one method: give ADAPTER or --method, not both")
    if beside == "vllm" and (adapter or method or max_tokens or engine == "embedded"):
        raise InputError("--beside vllm takes no ADAPTER, --method, --max-tokens or other engine")

    from kvmeld.audit.plan import AuditPlan
    from kvmeld.bench import beside_plain, beside_vllm, plain_audit
    from kvmeld.bench.workloads import Sizes, random_fuser

    given = {"sharer": sharer, "receiver": receiver, "device": device, "dtype": dtype}
    flags = {name: value for name, value in given.items() if value} | {"engine": engine}
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        if audit:
            plan = AuditPlan(data=[audit], limit=16, max_draft_tokens=max_draft_tokens or None)
            results.append(
                plain_audit.compare(flags | {"adapter": adapter or DEFAULT_ADAPTER}, plan)
            )
        elif beside == "vllm":
            flags["adapter"] = random_fuser(Path(scratch), sharer, receiver, width=448)
            sizes = Sizes(prompt_tokens, 8, max_draft_tokens or 80)
            results.append(beside_vllm.compare(flags, sizes, requests))
        else:
            adapters = [] if method == "c2c" else [adapter or DEFAULT_ADAPTER]
            if not adapter and method != "draft_kv":
                adapters.insert(0, random_fuser(Path(scratch), sharer, receiver, width=1024))
            sizes = Sizes(prompt_tokens, max_tokens, max_draft_tokens or 64)
            for path in adapters:
                results.append(beside_plain.compare(flags | {"adapter": path}, sizes, requests))
    kind = plain_audit if audit else beside_vllm if beside == "vllm" else beside_plain
    for result in results:
        print(f"\n{kind.table(result)}")
    if out:
        out.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
