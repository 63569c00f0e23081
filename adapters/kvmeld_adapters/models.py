"""Loading language models by reference: a folder, or `owner/name[@revision]` on the Hub."""

import hashlib
import json
import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from kvmeld_adapters.chat import ChatTokenizer
from kvmeld_adapters.config import ModelSpec
from kvmeld_adapters.errors import InputError, describe
from kvmeld_adapters.references import split_revision
from kvmeld_kernels.hook import Decoder, KVShape, kv_shape
from kvmeld_kernels.probe import UnsupportedModelError, hook_model

log = logging.getLogger(__name__)

_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]


class Source(NamedTuple):
    name: str
    revision: str | None  # the commit, for a model from the Hub
    folder: Path
    trust_code: bool = False  # whether Python in the folder may run


@dataclass(frozen=True)
class LanguageModel:
    """Everything about a model but its weights."""

    name: str = field(compare=False)
    revision: str | None = field(compare=False)
    folder: Path  # its identity
    config: Any = field(compare=False)
    generation: Any = field(compare=False)
    tokenizer: ChatTokenizer = field(compare=False)
    trust_code: bool = field(compare=False)

    @property
    def shape(self) -> KVShape:
        return kv_shape(self.config)

    @property
    def spec(self) -> ModelSpec:
        layers, heads, _ = shape = self.shape
        return ModelSpec(
            name=self.name,
            revision=self.revision,
            layers=layers,
            kv_heads=heads,
            kv_width=shape.width,
        )

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the model does: its commit, or its folder's files' sizes and times."""
        stats = {path.name: path.stat() for kind in _MODEL_FILES for path in self.folder.glob(kind)}
        files = sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
        return self.revision or hashlib.sha256(repr((self.name, files)).encode()).hexdigest()

    def weight_bytes(self, dtype: torch.dtype) -> int:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.config, trust_remote_code=self.trust_code)
        return model.num_parameters() * dtype.itemsize

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end an answer or a draft."""
        listed = self.generation.eos_token_id
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.hf.eos_token_id]
        return frozenset(i for i in (*ids, self.tokenizer.turn_end_id) if i is not None)

    def kv_bytes(self, dtype: torch.dtype, layers: int | None = None) -> int:
        """For one token, at every layer or at as many as given."""
        layers = self.shape.layers if layers is None else layers
        return 2 * layers * self.shape.width * dtype.itemsize

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        """transformers' own model, untouched."""
        try:
            model, report = AutoModelForCausalLM.from_pretrained(
                self.folder,
                dtype=dtype,
                trust_remote_code=self.trust_code,
                output_loading_info=True,
            )
        except Exception as error:  # a damaged or mismatched file can fail in any way
            raise InputError(
                f"cannot load the weights of {self.name}: {describe(error)}"
            ) from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"the weights of {self.name} lack {', '.join(missing[:3])}")
        model.name_or_path = self.name
        return model.to(device).eval().requires_grad_(False)

    def load_hooked(self, device: torch.device, dtype: torch.dtype) -> Decoder:
        try:
            return hook_model(self.load(device, dtype))
        except UnsupportedModelError as error:
            raise InputError(str(error)) from error


def can_share_ids(sharer: LanguageModel, receiver: LanguageModel) -> bool:
    """Whether the sharer can read the receiver's ids. Added tokens may differ, as Qwen's do."""
    ours, theirs = receiver.tokenizer.hf, sharer.tokenizer.hf
    added, known = {*ours.added_tokens_decoder, *theirs.added_tokens_decoder}, theirs.get_vocab()
    return len(ours) <= sharer.config.vocab_size and all(
        known.get(text) == i for text, i in ours.get_vocab().items() if i not in added
    )


def download_model(reference: str, trust_code: bool = False) -> Source:
    if (folder := Path(reference).expanduser()).is_dir():
        return Source(str(folder.resolve()), None, folder.resolve(), trust_code)
    name, revision = split_revision(reference)
    log.info("Fetching %s", name)
    try:
        snapshot = snapshot_download(
            name,
            revision=revision,
            allow_patterns=_MODEL_FILES + ["*.py"] * trust_code,
            ignore_patterns=["*/*"],
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"the model {reference} is neither a folder nor available from the Hugging Face Hub "
            f"(choose another with --sharer or --receiver): {error}"
        ) from error
    return Source(name, Path(snapshot).name, Path(snapshot).resolve(), trust_code)


def open_model(source: Source) -> LanguageModel:
    name, revision, folder, trust_code = source
    _check_files(folder, "model*.safetensors*")  # before either engine, whose errors name no file
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_code)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_code)
        generation = (
            GenerationConfig.from_pretrained(folder)
            if (folder / "generation_config.json").exists()
            else GenerationConfig.from_model_config(config)
        )
    except Exception as error:  # the tokenizers library raises a bare Exception
        _check_files(folder, "*.json")
        raise InputError(
            f"{name} is not a transformers language model: {describe(error)}"
        ) from error
    tokenizer.name_or_path = name
    text_config = config.get_text_config()
    return LanguageModel(
        name, revision, folder, text_config, generation, ChatTokenizer(tokenizer), trust_code
    )


def _check_files(folder: Path, pattern: str) -> None:
    """Name the first JSON or safetensors file that is cut short or does not parse."""
    for path in sorted(folder.glob(pattern)):
        try:
            if path.suffix == ".json":
                json.loads(path.read_text(encoding="utf-8"))
            elif path.suffix == ".safetensors":
                safe_open(path, "numpy")  # reads the header, and compares it with the file's size
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(
                f"{path} is damaged, so restore it or download it again: {error}"
            ) from error


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name}")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"there is no device {name}: PyTorch sees {count} GPUs")
    return torch.device("cuda", int(index or 0))


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware multiplies it natively, else float32."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        features = torch.cpu.get_capabilities()
        native = any(features.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32
