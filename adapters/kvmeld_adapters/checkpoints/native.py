"""Our format: a folder with a config, one safetensors file and a card."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file, save_file
from torch import Tensor

from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.config import AdapterConfig, BridgeConfig, FuserConfig
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.errors import InputError

Adapter = Bridge | Fuser

CONFIG, WEIGHTS, CARD = "adapter_config.json", "adapter_model.safetensors", "README.md"


def read(folder: Path) -> Adapter:
    text = (folder / CONFIG).read_text(encoding="utf-8-sig")
    config: BridgeConfig | FuserConfig = TypeAdapter(AdapterConfig).validate_json(text)
    adapter, tensors = empty(config), load_file(folder / WEIGHTS)
    check_tensors(WEIGHTS, tensors, {name: t.shape for name, t in adapter.state_dict().items()})
    # Copies do not change with the file, and multiply faster than its small mapped pages.
    adapter.load_state_dict({name: t.clone() for name, t in tensors.items()}, assign=True)
    return adapter


def empty(config: BridgeConfig | FuserConfig) -> Adapter:
    """An adapter that has shapes and no storage, for `load_state_dict(..., assign=True)`."""
    with torch.device("meta"):
        return Bridge(config) if config.method == "draft_kv" else Fuser(config)


def check_tensors(
    source: str, tensors: Mapping[str, object], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Require exactly these tensors, in these shapes, with finite values."""
    for fault, names in (
        ("lacks", shapes.keys() - tensors.keys()),
        ("has unexpected", tensors.keys() - shapes.keys()),
    ):
        if names:
            raise InputError(f"{source} {fault} tensors: {', '.join(sorted(map(str, names))[:5])}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise InputError(f"{name} in {source} is not a floating-point tensor")
        if tensor.shape != shapes[name]:
            found, wanted = list(tensor.shape), list(shapes[name])
            raise InputError(f"{name} in {source} has shape {found}, not {wanted}")
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise InputError(f"{name} in {source} holds NaN or infinity")


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists: remove it, or choose another folder")


def write(adapter: Adapter, card: str, folder: Path) -> None:
    """Write the whole folder or nothing. An existing adapter is never replaced."""
    require_vacant(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (staged := Path(scratch, "adapter")).mkdir()
        config = adapter.config.model_dump_json(indent=2, exclude_none=True)
        (staged / CONFIG).write_text(config + "\n", encoding="utf-8")
        (staged / CARD).write_text(card, encoding="utf-8")
        tensors = {name: t.contiguous().cpu() for name, t in adapter.state_dict().items()}
        save_file(tensors, staged / WEIGHTS)
        (staged / WEIGHTS).chmod((staged / CONFIG).stat().st_mode)  # safetensors ignores the umask
        staged.replace(folder)
