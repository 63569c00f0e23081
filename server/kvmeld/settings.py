"""The server's settings. Flags beat `KVMELD_*` variables, which beat the file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from kvmeld_adapters.config import Alignment, Names, Strict
from kvmeld_adapters.errors import InputError, explain
from kvmeld_adapters.references import DEFAULT_ADAPTER, short_name
from kvmeld_adapters.yaml_files import read_yaml

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
EngineName = Literal["auto", "embedded", "vllm"]
LogFormat = Literal["text", "json"]
_Size = Annotated[ByteSize, Field(gt=0)]


class AdapterEntry(Strict):
    path: str
    sharer: str | None = None
    alignment: Alignment | None = None


class ModelEntry(Strict, coerce_numbers_to_str=True):
    name: str = Field(min_length=1)
    receiver: str | None = None
    sharer: str | None = None
    fusion: Literal["parallel", "sequential"] = "sequential"
    adapters: list[AdapterEntry] = []

    @model_validator(mode="after")
    def _names_its_models(self) -> Self:
        if not self.adapters and not (self.receiver and self.sharer):
            raise ValueError("an entry needs adapters, or else both receiver and sharer")
        return self


class Settings(Strict, coerce_numbers_to_str=True):
    models: list[ModelEntry] = Field(min_length=1)
    engine: EngineName = "auto"
    device: str = "auto"
    dtype: Dtype = "auto"
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    api_key: Names = Field([], repr=False)
    no_auth: bool = False
    allowed_host: Names = []
    cors_origin: Names = []
    forbid_return_draft: bool = False
    trust_remote_code: bool = False
    workers: PositiveInt | None = None
    max_running: PositiveInt = 64
    max_waiting: NonNegativeInt = 1024
    max_body_size: _Size = Field("8MiB", validate_default=True)  # type: ignore[assignment]
    max_json_values: PositiveInt = 32_768
    max_messages: PositiveInt = 4096
    max_n: PositiveInt = 16
    max_draft_tokens: PositiveInt = 4096
    request_timeout: PositiveFloat = 600
    stall_timeout: float = Field(25, ge=2)
    drain_timeout: NonNegativeFloat = 30
    log_format: LogFormat = "text"
    otlp_endpoint: str | None = Field(None, pattern="^https?://")
    kv_cache_memory: _Size | None = None
    max_model_len: PositiveInt | None = None
    eager: bool = False
    no_speculation: bool = False
    vllm: dict[str, dict[str, Any]] = Field(
        default_factory=dict
    )  # engine arguments, by language model

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [entry.name for entry in self.models]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"more than one model is named {', '.join(sorted(repeated))}")
        if not all(key.strip() for key in self.api_key):
            raise ValueError("an API key cannot be empty")
        if "," in self.device and self.worker_count % len(self.devices):
            raise ValueError("workers must be a multiple of the number of devices")
        return self

    @property
    def devices(self) -> list[str]:
        return [name.strip() for name in self.device.split(",")]

    @property
    def worker_count(self) -> int:
        return self.workers or len(self.devices)


def load_settings(config: Path | None, **flags: Any) -> Settings:
    """`flags` are the fields of `Settings`, and `adapter`, `name`, `sharer` and `receiver`."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    model = {name: given.pop(name) for name in list(given) if name not in Settings.model_fields}
    values = (read_yaml(config) if config else {}) | given
    if unknown := set(model) - {"adapter", "name", "sharer", "receiver"}:
        raise InputError(f"settings: there is no setting {min(unknown)}")
    from_file = "models" in values and "adapter" not in model
    if not from_file and {"sharer", "receiver"} <= model.keys() and "adapter" not in model:
        values["models"] = [{"name": short_name(model["receiver"])} | model]
    elif not from_file:
        adapter = model.pop("adapter", DEFAULT_ADAPTER)
        values["models"] = [{"name": short_name(adapter), "adapters": [{"path": adapter}]}]
    try:
        settings = Settings.model_validate(values)
        models = [entry.model_dump() for entry in settings.models]
        if config and from_file:
            _anchor_paths(models, config.parent)
            values["vllm"] = {_anchor(k, config.parent): v for k, v in settings.vllm.items()}
        if model:
            _override(models, model)
        return Settings.model_validate(values | {"models": models})
    except ValidationError as error:
        raise InputError(f"settings: {explain(error)}") from error


def _anchor_paths(models: list[dict[str, Any]], folder: Path) -> None:
    for part in (part for entry in models for part in (entry, *entry["adapters"])):
        for key in ("path", "sharer", "receiver"):
            if part.get(key):
                part[key] = _anchor(part[key], folder)


def _anchor(reference: str, folder: Path) -> str:
    """A relative path in the file is looked for beside the file first."""
    return str(folder / reference) if (folder / reference).exists() else reference


def _override(models: list[dict[str, Any]], flags: dict[str, str]) -> None:
    if len(models) > 1 or ("sharer" in flags and len(models[0]["adapters"]) > 1):
        raise InputError(f"--{', --'.join(flags)} cannot tell which entry of the file is meant")
    for name, value in flags.items():
        (models[0]["adapters"][0] if name == "sharer" and models[0]["adapters"] else models[0])[
            name
        ] = value
