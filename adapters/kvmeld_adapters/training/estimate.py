"""What a run will need, said before it starts."""

import logging

import psutil
import torch
from torch import nn

from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.recipe import Recipe
from kvmeld_adapters.training.setting import Setting

log = logging.getLogger(__name__)

_PROGRAM_BYTES = 2**30
_BYTES_A_PARAMETER = 24  # weights, gradients, two moments, a snapshot, and a working copy


def training_bytes(
    recipe: Recipe, adapter: nn.Module, receiver: LanguageModel, layers: int, dtype: torch.dtype
) -> int:
    """The receiver, the adapter, and a micro-batch's activations through `layers` and the head."""
    config = receiver.config
    per_layer = 20 * config.hidden_size + 4 * config.intermediate_size
    per_token = (layers * per_layer + 3 * config.vocab_size) * dtype.itemsize
    learned = sum(parameter.numel() for parameter in adapter.parameters()) * _BYTES_A_PARAMETER
    return receiver.weight_bytes(dtype) + learned + recipe.micro_batch_tokens * per_token


def announce(setting: Setting, memory: int, disk: int) -> None:
    memory += _PROGRAM_BYTES
    cuda, budget = setting.device.type == "cuda", setting.cache.budget
    free = torch.cuda.mem_get_info(setting.device)[0] if cuda else psutil.virtual_memory().available
    log.log(
        logging.WARNING if memory > free or disk > budget else logging.INFO,
        "This run needs about %.1f GB of memory (%.1f free), "
        "and caches up to %.1f GB in %s (its budget is %.1f)",
        *(memory / 1e9, free / 1e9, disk / 1e9, setting.cache.folder, budget / 1e9),
    )


def fuser_bytes(
    recipe: Recipe,
    adapter: nn.Module,
    sharers: list[LanguageModel],
    receivers: list[LanguageModel],
    dtype: torch.dtype,
) -> int:
    """Every model stays loaded, and each fused token keeps the fuser's activations."""
    plan, deepest = recipe.fuser, max(receivers, key=lambda model: model.shape.layers)
    layers = deepest.shape.layers
    per_unit = plan.depth * (3 * plan.hidden_dim + 2 * plan.intermediate_dim)
    per_token = 2 * layers * per_unit * dtype.itemsize + 3 * max(m.kv_bytes(dtype) for m in sharers)
    others = sum(model.weight_bytes(dtype) for model in {*sharers, *receivers} - {deepest})
    own = training_bytes(recipe, adapter, deepest, layers, dtype)
    return others + own + recipe.micro_batch_tokens * per_token
