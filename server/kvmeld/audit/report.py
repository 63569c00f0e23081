"""A report for people: in the terminal, as a page, and in the adapter's card."""

import re
from pathlib import Path

from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvmeld.audit.pages import write_page
from kvmeld.audit.summary import Json
from kvmeld_adapters.checkpoints import layout
from kvmeld_adapters.checkpoints.scores import AuditScores, DatasetScores, weights_digest
from kvmeld_adapters.files import replacing

_CONDITIONS = {
    "matched": "Matched",
    "deranged": "Deranged",
    "receiver_only": "Receiver alone",
    "sharer_only": "Sharer alone",
    "t2t": "Text-to-text",
    "adapter_only": "Adapter only",
}
_GAINS = {
    "system_gain": ("System gain", "Matched less the receiver alone"),
    "pairing_gain": ("Pairing gain", "Matched less Deranged: what the right message is worth"),
    "mismatch_harm": ("Mismatch harm", "The receiver alone less Deranged"),
    "over_sharer": ("Over the sharer", "Matched less the sharer alone"),
    "over_t2t": ("Over text-to-text", "Matched less the same draft given as text"),
}
_RATIOS = {
    "retained_accuracy": ("Retained accuracy", "Adapter only, as a percentage of Matched"),
    "performance_gap_recovered": (
        "Gap recovered",
        "System gain, as a percentage of the sharer's lead",
    ),
}


def _number(value: float | None, digits: int = 1) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"


def _gain(gain: Json | None, sign: str = "+") -> str:
    return "{value:{0}.1f} [{low:.1f}, {high:.1f}]".format(sign, **gain) if gain else "n/a"


def _table(datasets: list[Json]) -> list[list[str]]:
    """A column for each dataset."""
    rows = [["", *(d["name"] for d in datasets)]]
    rows.append(["Rows, metric", *(f"{d['rows']}, {d['metric']}" for d in datasets)])
    rows += [
        [name, *(_number(d["scores"][k]) for d in datasets)] for k, name in _CONDITIONS.items()
    ]
    rows += [[name, *(_gain(d[k]) for d in datasets)] for k, (name, _) in _GAINS.items()]
    if any(d["equal_to_draft"] is not None for d in datasets):
        rows.append(["Equal to the draft", *(_number(d["equal_to_draft"]) for d in datasets)])
    if any(d["t2t_overflows"] for d in datasets):
        rows.append(["Too long as text", *(str(d["t2t_overflows"]) for d in datasets)])
    if any(d["passed_over"]["trained_on"] for d in datasets):
        skipped = (str(d["passed_over"]["trained_on"]) for d in datasets)
        rows.append(["Skipped as trained on", *skipped])
    return rows


def _holder_table(dataset: Json) -> list[list[str]]:
    """A column for each model that may hold the answer."""
    parts = dataset["by_holder"]
    rows = [[f"{dataset['name']}: the answer is held by", *parts]]
    rows.append(["Rows", *(str(part["rows"]) for part in parts.values())])
    return rows + [
        [name, *(_number(part["scores"][key]) for part in parts.values())]
        for key, name in _CONDITIONS.items()
    ]


def _tables(datasets: list[Json], columns: int) -> list[list[list[str]]]:
    scores = [_table(datasets[at : at + columns]) for at in range(0, len(datasets), columns)]
    return scores + [_holder_table(dataset) for dataset in datasets if "by_holder" in dataset]


def _markdown(table: list[list[str]]) -> str:
    heading, *rows = ([_as_text(cell) for cell in row] for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))


def print_report(report: Json) -> None:
    console = Console()
    console.print(Text(report["verdict"], "bold"))
    for heading, *rows in _tables(report["datasets"], columns=2):  # two fit in 80 characters
        table = Table()
        for index, name in enumerate(heading):
            table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(table)
    if route := report["route"]:
        line = (
            "route: a threshold of {threshold:.3f} calls the sharer on {sharer_calls:.0f}% of rows"
        )
        console.print(Text(f"{line}, and scores {{score:.1f}}".format(**route)))


def write_report(report: Json, out: Path) -> None:
    write_page(
        out,
        "report",
        report,
        conditions=_CONDITIONS,
        gains=_GAINS,
        ratios=_RATIOS,
        number=_number,
        gain=_gain,
        plot_scores=_plot_scores,
        plot_route=_plot_route,
    )


def write_card(report: Json, folder: Path) -> None:
    """Replace the card's Audit section, and the scores that the server reads."""
    scores = AuditScores(
        **{name: report[name] for name in ("sharer", "receiver", "verdict")},
        route_threshold=report["route"] and report["route"]["threshold"],
        weights_sha256=weights_digest(folder),
        datasets=[
            DatasetScores(**{name: dataset[name] for name in DatasetScores.model_fields})
            for dataset in report["datasets"]
        ],
    )
    table = "\n".join(map(_markdown, _tables(report["datasets"], len(report["datasets"]))))
    section = (
        f"## Audit\n\n{_as_text(report['verdict'])}\n\n```sh\n{report['command']}\n```\n\n{table}\n"
        "Scores are percentages. Brackets are 95% paired bootstrap intervals.\n"
    )
    card = folder / layout.CARD
    text = card.read_text(encoding="utf-8-sig") if card.exists() else ""
    before, _, rest = f"\n{text}".partition("\n## Audit\n")
    after = "".join(rest.partition("\n## ")[1:])
    text = f"{before.strip()}\n\n{section}{after}".lstrip()
    for path, content in (
        (card, text),
        (folder / layout.AUDIT, scores.model_dump_json(indent=2) + "\n"),
    ):
        with replacing(path) as partial:
            partial.write_text(content, encoding="utf-8")


def _as_text(text: str) -> str:
    return re.sub(r"[\\|<>*`]|\](?=\()", lambda match: f"\\{match[0]}", text)


def _plot_scores(dataset: Json) -> Figure:
    figure = Figure((9, 2.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    scores = {_CONDITIONS[k]: v for k, v in dataset["scores"].items() if v is not None}
    colours = ["#1f5fbf" if name == "Matched" else "#9aa5b1" for name in scores]
    left.bar_label(left.barh(list(scores), list(scores.values()), color=colours), fmt=" %.1f")
    left.set(xlim=(0, 112), xticks=range(0, 101, 25), xlabel=f"{dataset['metric']} (%)")
    for key, (name, _) in _GAINS.items():
        if gain := dataset[key]:
            right.plot([gain["low"], gain["high"]], [name, name], color="#1f5fbf")
            right.plot(gain["value"], name, "o", color="#1f5fbf")
    right.axvline(0, color="0.4", linewidth=0.8)
    right.set(xlabel="points, with 95% intervals", ymargin=0.15)
    for axes in (left, right):
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _plot_route(route: Json) -> Figure:
    figure = Figure((6, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*((p["sharer_calls"], p["score"]) for p in route["curve"]), strict=True))
    axes.plot(route["sharer_calls"], route["score"], "o", color="#c2410c", label="the threshold")
    axes.set(xlabel="requests that call the sharer (%)", ylabel="score (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
