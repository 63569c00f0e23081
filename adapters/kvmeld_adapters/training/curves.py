"""Losses over a run: TensorBoard logs as it goes, and a picture at its end."""

import shutil
from pathlib import Path
from typing import NamedTuple, Self

from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter


class Point(NamedTuple):
    stage: str
    series: str  # training, or held out: matched, deranged, alone
    update: int
    loss: float


class Curves:
    def __init__(self, folder: Path | None, points: list[Point]) -> None:
        """Log to `folder`, if there is one, starting over from the checkpoint's `points`."""
        self._points, self._writer = points, None
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            self._writer = SummaryWriter(str(folder), flush_secs=10)
        for point in points:
            self._write(point)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()

    def add(self, stage: str, series: str, update: int, loss: float) -> None:
        self._points.append(point := Point(stage, series, update, loss))
        self._write(point)

    def _write(self, point: Point) -> None:
        if self._writer:
            self._writer.add_scalar(f"{point.stage}/{point.series}", point.loss, point.update)


def plot(points: list[Point], path: Path) -> None:
    """A panel for each stage. Its training line includes its replays in later stages."""
    stages = list(dict.fromkeys(point.stage for point in points))
    figure = Figure((4 * len(stages), 3.2), layout="constrained")
    for axes, stage in zip(figure.subplots(1, len(stages), squeeze=False)[0], stages, strict=True):
        for series in ("training", "matched", "deranged", "alone"):
            if own := [p[2:] for p in points if (p.stage, p.series) == (stage, series)]:
                style = {"linewidth": 0.7, "color": "0.6"} if series == "training" else {}
                label = series if style else f"held out, {series}"
                axes.plot(*zip(*own, strict=True), "-" if style else "o-", label=label, **style)
        axes.set_title(stage, parse_math=False)
        axes.set(xlabel="update", ylabel="nats a token", yscale="log")
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=80)
