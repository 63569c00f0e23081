"""`kvmeld serve`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kvmeld.cli.options import ADAPTER_HELP, DEVICE_HELP, DTYPE_HELP, MODEL_HELP
from kvmeld.settings import Dtype, EngineName, Settings, load_settings


def _flag(name: str, meaning: str) -> Any:
    """An option that is None unless given, so that the file's value can stand."""
    field = Settings.model_fields.get(name)
    if field and field.default and field.default != "auto":
        meaning += f" Default: {field.default}."
    flag, variable = f"--{name.replace('_', '-')}", f"KVMELD_{name.upper()}"
    return Option(flag, help=meaning, envvar=variable)


def serve(
    adapter: Annotated[str | None, Argument(help=ADAPTER_HELP, envvar="KVMELD_ADAPTER")] = None,
    name: Annotated[str | None, _flag("name", "What requests give as their model.")] = None,
    sharer: Annotated[str | None, _flag("sharer", MODEL_HELP)] = None,
    receiver: Annotated[str | None, _flag("receiver", MODEL_HELP)] = None,
    config: Annotated[Path | None, _flag("config", "A YAML file of models and settings.")] = None,
    engine: Annotated[EngineName | None, _flag("engine", "What runs the models.")] = None,
    device: Annotated[str | None, _flag("device", DEVICE_HELP)] = None,
    dtype: Annotated[Dtype | None, _flag("dtype", DTYPE_HELP)] = None,
    host: Annotated[str | None, _flag("host", "The address to listen on.")] = None,
    port: Annotated[int | None, _flag("port", "0 takes a free port.")] = None,
    api_key: Annotated[str | None, _flag("api_key", "The bearer token for /v1.")] = None,
    no_auth: Annotated[bool | None, _flag("no_auth", "Allow a public host with no key.")] = None,
    max_running: Annotated[int | None, _flag("max_running", "Requests served at once.")] = None,
    max_waiting: Annotated[int | None, _flag("max_waiting", "More than this get 429.")] = None,
    kv_cache_memory: Annotated[
        str | None, _flag("kv_cache_memory", "For all models together, such as 8GiB.")
    ] = None,
    max_model_len: Annotated[int | None, _flag("max_model_len", "Caps every context.")] = None,
    eager: Annotated[bool | None, _flag("eager", "Start sooner, and decode uncompiled.")] = None,
) -> None:
    """Serve an adapter and its models over HTTP. By default, the bundled bridge."""
    settings = load_settings(**locals())

    from kvmeld.api import server
    from kvmeld.workers.handle import WorkerStoppedError

    try:
        server.serve(settings)
    except WorkerStoppedError as error:
        sys.exit(f"error: {error}")
