"""Options that several commands share."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import ByteSize, TypeAdapter, ValidationError
from typer import Argument, Context, Option

from kvmeld import settings
from kvmeld_adapters.errors import InputError
from kvmeld_kernels.folders import cache_home

if TYPE_CHECKING:
    from kvmeld_adapters.cache import DiskCache

ADAPTER_HELP = "A bundled name, a path, or owner/repo[/subfolder][@revision] on the Hub."
MODEL_HELP = "A folder, or owner/name[@revision] on the Hub."
DEVICE_HELP = "auto, cpu, cuda or cuda:N."
DTYPE_HELP = "auto is bfloat16 where the hardware has it, else float32."

Adapter = Annotated[str, Argument(help=ADAPTER_HELP)]
Model = Annotated[str | None, Option(help=MODEL_HELP)]
Device = Annotated[str, Option(help=DEVICE_HELP)]
Dtype = Annotated[settings.Dtype, Option(help=DTYPE_HELP)]
Data = Annotated[
    list[str] | None,
    Option(help="A file, or owner/name[:config][:split] on the Hub. May be repeated."),
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Change any field of the recipe. May be repeated."),
]
CacheDir = Annotated[
    Path | None,
    Option(
        envvar="KVMELD_CACHE_DIR", help="For drafts and states. [default: ~/.cache/kvmeld/states]"
    ),
]
CacheSize = Annotated[str, Option(envvar="KVMELD_CACHE_SIZE", help="That folder's disk budget.")]
CACHE_SIZE = "20GB"


def open_cache(folder: Path | None, size: str) -> "DiskCache":
    from kvmeld_adapters.cache import DiskCache

    try:
        budget = TypeAdapter(ByteSize).validate_python(size)
    except ValidationError as error:
        raise InputError(f"--cache-size must be a size such as 20GB, not {size}") from error
    return DiskCache(folder or cache_home() / "states", budget)


def public_command(context: Context) -> str:
    """The command as given, for a card: paths lose their folders."""
    words = ["kvmeld", str(context.info_name)]
    for parameter in sorted(context.command.params, key=lambda p: p.opts[0].startswith("-")):
        name = str(parameter.name)
        source, value = context.get_parameter_source(name), context.params[name]
        if source and source.name == "COMMANDLINE" and not name.startswith("cache"):
            for each in value if isinstance(value, list | tuple) else [value]:
                local = name == "out" or os.path.exists(str(each))  # noqa: PTH110 (any text)
                words += [flag for flag in parameter.opts[:1] if flag.startswith("-")]
                words += (
                    [] if each is True else [Path(str(each)).resolve().name if local else str(each)]
                )
    return shlex.join(words)
