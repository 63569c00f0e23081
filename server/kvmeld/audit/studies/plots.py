"""The studies' figures."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from kvmeld.audit.summary import Json


def _panels(count: int, height: float = 3.0) -> tuple[Figure, Any]:
    figure = Figure((9, height), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def enrichment(study: Json) -> Figure:
    figure, (single, several) = _panels(2)
    counts = range(1, len(study["by_layer"]) + 1)
    single.plot(study["by_layer"], "o")
    single.set(xlabel="the one enriched layer", ylabel="accuracy (%)")
    several.plot(counts, study["best_k"], label="best first")
    several.plot(counts, study["worst_k"], label="worst first")
    several.set(xlabel="enriched layers")
    for axes in (single, several):
        axes.axhline(study["direct"], color="0.5", linestyle="--", label="none")
    several.legend(frameon=False)
    return figure


def transformation(study: Json) -> Figure:
    figure, panels = _panels(2, 3.6)
    for axes, (name, half) in zip(panels, study.items(), strict=True):
        for space, points in half["tsne"].items():
            axes.scatter(*np.array(points).T, s=6, alpha=0.6, label=space)
        axes.set(title=name, xticks=[], yticks=[])
    panels[0].legend(frameon=False, markerscale=2)
    return figure


def gates(layers: list[int], opened: list[list[int]], weights: list[Any] | None) -> Figure:
    figure, panels = _panels(2, 2.6)
    for half, (axes, name) in enumerate(zip(panels, ("keys", "values"), strict=True)):
        rows = [opened[half], *(weights[half] if weights else [])]
        image = axes.imshow(rows, vmin=0, vmax=1, aspect="auto", cmap="Blues")
        axes.set(title=name, xlabel="receiver layer")
        axes.set_xticks(range(0, len(layers), 4), layers[::4])
        axes.set_yticks(range(len(rows)), ["gate", *(f"head {i}" for i in range(len(rows) - 1))])
    figure.colorbar(image, ax=panels)
    return figure


def replacement(study: Json) -> Figure:
    figure, (axes,) = _panels(1)
    for key, label in (("former", "from the start"), ("latter", "from the end")):
        axes.plot(100 * np.array(study["shares"]), study[key], "o-", label=label)
    axes.set(xlabel="tokens whose KV is the fused one (%)", ylabel="accuracy (%)")
    axes.legend(frameon=False)
    return figure
