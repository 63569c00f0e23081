"""`kvmeld train`."""

import logging
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from kvmeld.cli import options

if TYPE_CHECKING:
    from kvmeld.engines.options import EngineOptions
    from kvmeld_adapters.messages import Sharer
    from kvmeld_adapters.models import LanguageModel

log = logging.getLogger(__name__)

Models = Annotated[
    list[str] | None, Option(help=f"{options.MODEL_HELP} Repeat for a latent space.")
]


def train(
    context: Context,
    out: Annotated[Path, Option(help="The new adapter's folder.")],
    recipe: Annotated[str, Argument(help="A bundled recipe or a YAML file.")] = "quick",
    sharer: Models = None,
    receiver: Models = None,
    data: options.Data = None,
    exclude: Annotated[list[str] | None, Option(help="Data whose questions to leave out.")] = None,
    start_from: Annotated[str | None, Option(help="An adapter to train further.")] = None,
    seed: Annotated[int | None, Option(help="Orders the data.")] = None,
    assignments: options.Assignments = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the adapter in --out.")] = False,
    cache_dir: options.CacheDir = None,
    cache_size: options.CacheSize = options.CACHE_SIZE,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Train a bridge or a fuser. Repeat the command to resume an interrupted run."""
    from kvmeld_adapters.training.recipe import load_recipe
    from kvmeld_adapters.training.resume import begun_settings

    flags: dict[str, object] = {"sharer": sharer, "receiver": receiver, "data": data}
    flags |= {"exclude": exclude, "start_from": start_from, "seed": seed}
    given = {name: value for name, value in flags.items() if value is not None}
    # A bundled recipe may have changed since an unfinished run began. A file is the user's to keep.
    begun = {} if Path(recipe).expanduser().is_file() else begun_settings(out)
    if begun:
        log.info("Continuing with the recipe that the run in %s.work began with", out)
    plan = load_recipe(recipe, begun | given, assignments or ())

    from accelerate import PartialState

    from kvmeld.console import progress
    from kvmeld.engines.options import CPU_KV_BYTES, EngineOptions
    from kvmeld_adapters.meter import Meter
    from kvmeld_adapters.models import pick_device, pick_dtype
    from kvmeld_adapters.training.setting import Setting
    from kvmeld_adapters.training.train import train as run

    where = pick_device(device)
    processes = PartialState(cpu=where.type == "cpu", timeout=timedelta(hours=12))
    if processes.num_processes > 1 and where.type == "cuda":
        where = processes.device
    if not processes.is_main_process:
        for package in ("kvmeld", "kvmeld_adapters"):
            logging.getLogger(package).setLevel(logging.ERROR)
    engine = EngineOptions(where, pick_dtype(dtype, where)).offline()
    with progress(processes.is_main_process) as bars:
        setting = Setting(
            where,
            engine.dtype,
            processes,
            options.open_cache(cache_dir, cache_size),
            lambda model: _start_sharer(model, engine),
            CPU_KV_BYTES,
            Meter(bars),
        )
        run(plan, out, setting, options.public_command(context), overwrite)
    if processes.is_main_process:
        print(f"Saved {out}. Serve it with: kvmeld serve {out}")
    processes.destroy_process_group()


def _start_sharer(model: "LanguageModel", engine_options: "EngineOptions") -> "Sharer":
    import asyncio

    from kvmeld.engines.embedded.engine import EmbeddedEngine
    from kvmeld.methods.drafts import make_messages

    engine = EmbeddedEngine({model: []}, engine_options)
    return lambda asks, layers: asyncio.run(make_messages(engine, model, asks, layers))
