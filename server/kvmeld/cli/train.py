"""`kvmeld train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvmeld.cli import options


def train(
    out: Annotated[Path, Option(help="The new adapter's folder.")],
    recipe: Annotated[str, Argument(help="A bundled recipe or a YAML file.")] = "quick",
    sharer: options.Model = None,
    receiver: options.Model = None,
    data: Annotated[list[Path] | None, Option(help="A JSON Lines file. May be repeated.")] = None,
    start_from: Annotated[str | None, Option(help="A bridge to train further.")] = None,
    seed: Annotated[int | None, Option(help="Orders the data.")] = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Train a Draft-KV bridge. Repeat the command to resume an interrupted run."""
    from kvmeld.console import progress
    from kvmeld.engines.embedded.engine import EmbeddedEngine
    from kvmeld.engines.options import EngineOptions
    from kvmeld.methods.drafts import BatchedSharer
    from kvmeld_adapters.models import LanguageModel, pick_device, pick_dtype
    from kvmeld_adapters.training.recipe import load_recipe
    from kvmeld_adapters.training.train import train as run

    flags = {"sharer": sharer, "receiver": receiver, "data": data, "seed": seed}
    flags["start_from"] = start_from
    plan = load_recipe(recipe, {name: value for name, value in flags.items() if value is not None})
    where = pick_device(device)
    precision = pick_dtype(dtype, where)

    def start_sharer(model: LanguageModel) -> BatchedSharer:
        return BatchedSharer(EmbeddedEngine({model: []}, EngineOptions(where, precision)), model)

    with progress() as bars:
        run(plan, out, start_sharer, where, precision, bars)
    print(f"Saved {out}. Serve it with: kvmeld serve {out}")
