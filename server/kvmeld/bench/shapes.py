"""Models with random weights in the papers' shapes. Without speculation, they time as real ones."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvmeld.bench.workloads import WORDS
from kvmeld_adapters.errors import InputError

PREFIX = "random:"

_FIELDS = (
    "model_type num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim "
    "intermediate_size tie_word_embeddings vocab_size"
)
SHAPES = {
    "qwen2.5-0.5b": ("qwen2", 24, 896, 14, 2, 64, 4864, True, 151_936),
    "qwen3-0.6b": ("qwen3", 28, 1024, 16, 8, 128, 3072, True, 151_936),
    "qwen3-4b": ("qwen3", 36, 2560, 32, 8, 128, 9728, True, 151_936),
    "qwen3-8b": ("qwen3", 36, 4096, 32, 8, 128, 12_288, False, 151_936),
    "tiny": ("qwen3", 4, 64, 4, 2, 32, 128, True, 8192),
}
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_NOISE = 2**24 + 1  # numbers, which repeat through a larger matrix, out of step with its rows


def resolve(reference: str | None, parent: Path) -> str | None:
    """Write `random:NAME` into `parent`, and return its folder. Any other reference stands."""
    if not (reference and reference.startswith(PREFIX)):
        return reference
    if (name := reference.removeprefix(PREFIX).lower()) not in SHAPES:
        raise InputError(f"there is no shape {name}: choose from {', '.join(SHAPES)}")
    if not (folder := parent / name).exists():
        settings: dict[str, Any] = dict(zip(_FIELDS.split(), SHAPES[name], strict=True))
        config = AutoConfig.for_model(**settings, max_position_embeddings=32_768, dtype="bfloat16")
        config.save_pretrained(folder)
        _write_tokenizer(folder)
        _write_weights(config, folder)
    return str(folder)


def _write_tokenizer(folder: Path) -> None:
    learner = ByteLevelBPETokenizer()
    special = ["<|end|>", "<|start|>"]
    learner.train_from_iterator([f" {WORDS}"], 1000, 1, False, special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=learner._tokenizer, eos_token=special[0])
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)


def _write_weights(config: Any, folder: Path) -> None:
    """One file for each tensor, so that the model is never whole in memory."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    noise = (torch.randn(_NOISE, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    files = {}
    for index, (name, weight) in enumerate(model.named_parameters()):
        source = noise[index * 4099 :]
        values = (
            source.repeat(-(-weight.numel() // len(source)))
            if weight.numel() > len(source)
            else source
        )
        values = values[: weight.numel()].view(weight.shape)
        files[name] = f"model-{index}.safetensors"
        save_file({name: values + 1 if "norm" in name else values}, folder / files[name])
    listing = json.dumps({"metadata": {}, "weight_map": files})
    (folder / "model.safetensors.index.json").write_text(listing, encoding="utf-8")
