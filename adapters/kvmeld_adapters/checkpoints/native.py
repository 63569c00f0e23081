"""Our format: a folder with a config, one safetensors file and a card."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.c2c.latent import LatentSpace
from kvmeld_adapters.checkpoints.layout import ALL, CARD, CONFIG, WEIGHTS
from kvmeld_adapters.config import AdapterConfig, BridgeConfig
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.draft_kv.paper import PaperBridge
from kvmeld_adapters.draft_kv.wide import WideBridge
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.files import claim_folder, naming_write_errors

Adapter = Bridge | Fuser | LatentSpace


def read_config(folder: Path) -> AdapterConfig:
    text = (folder / CONFIG).read_text(encoding="utf-8-sig")
    return TypeAdapter(AdapterConfig).validate_json(text)


def read(folder: Path) -> Adapter:
    adapter = empty(read_config(folder))
    try:
        tensors = load_file(folder / WEIGHTS)
    except SafetensorError as error:
        raise InputError(f"{folder / WEIGHTS} is damaged: {error}") from error
    check_tensors(WEIGHTS, tensors, {name: t.shape for name, t in adapter.state_dict().items()})
    # Copies do not change with the file, and multiply faster than its small mapped pages.
    adapter.load_state_dict({name: t.clone() for name, t in tensors.items()}, assign=True)
    return adapter


def empty(config: AdapterConfig) -> Adapter:
    """An adapter that has shapes and no storage, for `load_state_dict(..., assign=True)`."""
    with torch.device("meta"):
        if config.method == "c2c_latent":
            return LatentSpace(config)
        return make_bridge(config) if config.method == "draft_kv" else Fuser(config)


def make_bridge(config: BridgeConfig) -> Bridge:
    return WideBridge(config) if config.wide else PaperBridge(config)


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


def require_vacant(folder: Path, overwrite: bool = False) -> None:
    """Even `overwrite` gives up only a folder that holds an adapter and nothing else."""
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    if overwrite and (others := names - ALL):
        raise InputError(f"{folder} is not replaced: {min(others)} in it is no part of an adapter")
    if overwrite and names:
        try:
            read_config(folder)
        except (OSError, ValueError) as error:
            raise InputError(f"{folder} is not replaced: it holds no kvmeld adapter") from error
    if folder.is_file() or (names and not overwrite):
        raise InputError(f"{folder} already exists: remove it, or choose another folder")


def write(adapter: Adapter, card: str, folder: Path) -> None:
    with writing(adapter, card, folder):
        pass


@contextmanager
def writing(adapter: Adapter, card: str, folder: Path, overwrite: bool = False) -> Iterator[Path]:
    """Write the whole folder or nothing. More files may be added to the one yielded.

    It is put together in FOLDER.saving. If a kill leaves that behind, the next save takes it over.
    """
    require_vacant(folder, overwrite)
    folder = folder.resolve()
    scratch = Path(f"{folder}.saving")
    claim = claim_folder(scratch, {"saving": folder.name})
    with claim, naming_write_errors(folder), ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, scratch)
        staged, replaced = scratch / "adapter", scratch / "replaced"
        for leftover in (staged, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
        staged.mkdir()
        config = adapter.config.model_dump_json(indent=2, exclude_none=True)
        (staged / CONFIG).write_text(config + "\n", encoding="utf-8")
        (staged / CARD).write_text(card, encoding="utf-8")
        tensors = {name: t.contiguous().cpu() for name, t in adapter.state_dict().items()}
        save_file(tensors, staged / WEIGHTS)
        (staged / WEIGHTS).chmod((staged / CONFIG).stat().st_mode)  # safetensors ignores the umask
        yield staged
        if overwrite and folder.exists():
            folder.replace(replaced)
        staged.replace(folder)
