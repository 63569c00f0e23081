"""Figures as text and as a plot."""

from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from kvmeld.bench.workloads import Json
from kvmeld.events import STAGES

_HEADING = "{sharer} -> {receiver}, {dtype} on {device}"
_CASE = "{method}, {prompt_tokens} in, {max_tokens} out, {concurrency} at once"
_LATENCIES = "first_token", "between_tokens", "total"


def table(rows: list[Json]) -> str:
    lines = []
    for heading, group in groupby(rows, lambda row: _HEADING.format(**row)):
        limit = (own := list(group))[0]["limit"]
        speeds = f"{limit['bytes_per_second'] / 1e9:.0f} GB/s, {limit['flops'] / 1e9:.0f} GFLOP/s"
        columns = "".join(f"{name.replace('_', ' '):>20}" for name in _LATENCIES)
        lines += [f"\n{heading} ({speeds})", f"{'ms, p50 / p99':24}{columns}  requests/s  drafted"]
        for row in own:
            ours = row["kvmeld"]
            stages = (f"{stage} {s * 1000:.1f}" for stage, s in ours["stages"].items() if s)
            lines += [f"\n{_CASE.format(**row)}", _line("kvmeld", ours)]
            for name, other in row["beside"].items():
                speedup, ms = other["speedup"], other["kvmeld_total"]["p50"] * 1000
                lines.append(f"{_line(name, other)}  speed-up {speedup:.2f} x, at {ms:.0f} ms")
            share, peak = row["limit"]["share"], row["peak_bytes"] / 1e9
            lines.append(
                f"  {share:.0%} of the limit; {peak:.1f} GB; by stage: {', '.join(stages)}"
            )
    return "\n".join(lines)


def listing(name: str, figures: dict[str, float]) -> str:
    return "\n".join([f"\n{name}", *(f"{value:>10.3f}  {what}" for what, value in figures.items())])


def _line(name: str, figures: Json) -> str:
    cells = (" / ".join(f"{s * 1000:.1f}" for s in figures[key].values()) for key in _LATENCIES)
    rates = f"{figures['requests_per_second']:>12.3f}{figures['draft_tokens']:>9.0f}"
    return f"  {name:22}{''.join(f'{cell:>20}' for cell in cells)}{rates}"


def plot(rows: list[Json], path: Path) -> None:
    figure = Figure(figsize=(12, 1.8 + 0.55 * len(rows)), layout="constrained")
    speed, split = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    names = list(dict.fromkeys(name for row in rows for name in row["beside"]))
    rates = {"kvmeld": [row["kvmeld"]["requests_per_second"] for row in rows]}
    rates |= {n: [r["beside"].get(n, {}).get("requests_per_second") for r in rows] for n in names}
    rates["limit, without speculation"] = [r["concurrency"] / r["limit"]["seconds"] for r in rows]
    for (name, values), marker in zip(rates.items(), "os^vD", strict=False):
        speed.plot(values, range(len(rows)), "k|" if "limit" in name else marker, label=name, ms=9)
    speed.set(xscale="log", xlabel="Requests a second")
    speed.set_yticks(range(len(rows)), [_CASE.format(**row) for row in rows])
    speed.invert_yaxis()
    speed.grid(alpha=0.3)
    before = [0.0] * len(rows)
    for stage in (stage for stage in STAGES if stage != "total"):
        seconds = [row["kvmeld"]["stages"] for row in rows]
        shares = [100 * own[stage] / (sum(own.values()) - own["total"]) for own in seconds]
        split.barh(range(len(rows)), shares, 0.6, before, label=stage)
        before = [a + b for a, b in zip(before, shares, strict=True)]
    split.set(xlabel="Share of a request's time, %", xlim=(0, 100))
    for axes in (speed, split):
        axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    figure.savefig(path, dpi=110)
