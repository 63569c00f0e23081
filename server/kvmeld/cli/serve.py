"""`kvmeld serve`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kvmeld.cli.options import ADAPTER_HELP, DTYPE_HELP, MODEL_HELP
from kvmeld.settings import Dtype, EngineName, LogFormat, Settings, load_settings

_DEVICES = "auto, cpu, cuda or cuda:N; or several, with commas, for a worker on each."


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
    device: Annotated[str | None, _flag("device", _DEVICES)] = None,
    dtype: Annotated[Dtype | None, _flag("dtype", DTYPE_HELP)] = None,
    workers: Annotated[
        int | None, _flag("workers", "Processes that each hold every model.")
    ] = None,
    kv_cache_memory: Annotated[
        str | None, _flag("kv_cache_memory", "For each worker's models together, such as 8GiB.")
    ] = None,
    max_model_len: Annotated[int | None, _flag("max_model_len", "Caps every context.")] = None,
    eager: Annotated[bool | None, _flag("eager", "Start sooner, and decode uncompiled.")] = None,
    no_speculation: Annotated[
        bool | None, _flag("no_speculation", "The receiver guesses no draft tokens.")
    ] = None,
    trust_remote_code: Annotated[
        bool | None, _flag("trust_remote_code", "Run Python that comes with a model.")
    ] = None,
    host: Annotated[str | None, _flag("host", "The address to listen on.")] = None,
    port: Annotated[int | None, _flag("port", "0 takes a free port.")] = None,
    api_key: Annotated[
        list[str] | None, _flag("api_key", "A bearer token. May be repeated.")
    ] = None,
    no_auth: Annotated[bool | None, _flag("no_auth", "Allow a public host with no key.")] = None,
    allowed_host: Annotated[
        list[str] | None,
        _flag("allowed_host", "A name by which a server with no key is reached. May be repeated."),
    ] = None,
    cors_origin: Annotated[
        list[str] | None, _flag("cors_origin", "A site whose pages may call. May be repeated.")
    ] = None,
    forbid_return_draft: Annotated[
        bool | None, _flag("forbid_return_draft", "Refuse requests for the draft.")
    ] = None,
    max_running: Annotated[
        int | None, _flag("max_running", "Running answers per worker. A request counts as its n.")
    ] = None,
    max_waiting: Annotated[
        int | None, _flag("max_waiting", "Queued answers per worker. Beyond this, HTTP 429.")
    ] = None,
    max_body_size: Annotated[str | None, _flag("max_body_size", "Of a request.")] = None,
    max_json_values: Annotated[
        int | None, _flag("max_json_values", "Max JSON values in a request and its tool calls.")
    ] = None,
    max_messages: Annotated[int | None, _flag("max_messages", "In a conversation.")] = None,
    max_n: Annotated[int | None, _flag("max_n", "Answers to one request.")] = None,
    max_draft_tokens: Annotated[int | None, _flag("max_draft_tokens", "Caps every draft.")] = None,
    request_timeout: Annotated[float | None, _flag("request_timeout", "In seconds.")] = None,
    stall_timeout: Annotated[
        float | None, _flag("stall_timeout", "Seconds of silence that restart a worker.")
    ] = None,
    drain_timeout: Annotated[
        float | None, _flag("drain_timeout", "Seconds that requests get after SIGTERM.")
    ] = None,
    log_format: Annotated[LogFormat | None, _flag("log_format", "On standard error.")] = None,
    otlp_endpoint: Annotated[
        str | None, _flag("otlp_endpoint", "An OpenTelemetry collector's HTTP address.")
    ] = None,
) -> None:
    """Serve an adapter and its models over HTTP. By default, the bundled bridge."""
    settings = load_settings(**locals())

    from kvmeld.api import server
    from kvmeld.workers.handle import WorkerStoppedError

    try:
        server.serve(settings)
    except WorkerStoppedError as error:
        sys.exit(f"error: {error}")
