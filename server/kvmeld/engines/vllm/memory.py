"""One budget for every model's blocks, every model's shared arena, and KV between jobs."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from kvmeld.engines.options import CPU_KV_BYTES, EngineOptions, too_little_memory
from kvmeld.engines.vllm.instructions import PAGE_SIZE
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel

_ARENAS_SHARE = 0.375
_LARGEST_BLOCK = 128
_RANK_OVERHEAD = 3 * 2**30  # a CUDA context, activations and graphs
_CUDA_FREE_SHARE = 0.92


class Allowance(NamedTuple):
    """What each of a model's ranks gets."""

    devices: list[int]  # empty on the CPU
    tokens: int  # the most for one sequence
    cache_bytes: int
    arena_pages: int
    speculator: LanguageModel | None  # whose weights and KV it holds too


class _Placed(NamedTuple):
    model: LanguageModel
    ranks: int
    devices: list[int]
    copies: int  # of each KV head
    held: list[LanguageModel]  # itself, and any speculator

    def kv_bytes(self, dtype: torch.dtype) -> int:
        return sum(model.kv_bytes(dtype) for model in self.held) * self.copies


def share_out(
    arguments: Mapping[LanguageModel, Mapping[str, Any]],
    options: EngineOptions,
    speculators: Mapping[LanguageModel, LanguageModel],
    free_bytes: Callable[[int], int] = lambda device: torch.cuda.mem_get_info(device)[0],
) -> tuple[int, dict[LanguageModel, Allowance]]:
    """Return the bytes that requests may keep between jobs, and each model's allowance.

    Every model gets blocks for the same number of tokens, and a shared arena as large as what
    requests may keep, so that any job of an admitted request fits.
    """
    placed = [
        _place(m, given, options.device, speculators.get(m)) for m, given in arguments.items()
    ]
    token_bytes = sum(p.kv_bytes(options.dtype) for p in placed)
    arena_share = _ARENAS_SHARE / (1 + sum(p.copies for p in placed))
    total = options.kv_cache_bytes or CPU_KV_BYTES
    if options.device.type == "cuda" and not options.kv_cache_bytes:
        taken: Counter[int] = Counter()
        needs = {options.device.index: arena_share}  # by device, as shares of the total
        for p in placed:
            blocks_share = (1 - _ARENAS_SHARE) * p.kv_bytes(options.dtype) / token_bytes
            weights = sum(_weight_bytes(model, options.dtype) for model in p.held)
            for device in p.devices:
                needs[device] = (
                    needs.get(device, 0) + (blocks_share + arena_share * p.copies) / p.ranks
                )
                taken[device] += weights // p.ranks + _RANK_OVERHEAD
        spare = {device: free_bytes(device) * _CUDA_FREE_SHARE - taken[device] for device in needs}
        total = int(min(spare[device] / share for device, share in needs.items()))
        if total <= 0:
            raise InputError(
                "the weights seem to leave no GPU memory for KV. If vLLM quantises them as it "
                "loads, give --kv-cache-memory; otherwise spread the models over more devices"
            )
    tokens = int(total * (1 - _ARENAS_SHARE)) // token_bytes // _LARGEST_BLOCK * _LARGEST_BLOCK
    if tokens < 3 * _LARGEST_BLOCK:
        raise too_little_memory(total, token_bytes)

    # A job's regions each round up to whole pages, which an arena keeps spare.
    slack = 2 * PAGE_SIZE * max(p.model.kv_bytes(options.dtype) for p in placed)
    arena_bytes = int(total * arena_share)
    if arena_bytes <= slack:
        raise too_little_memory(total, token_bytes)
    return (
        arena_bytes - slack,
        {
            p.model: Allowance(
                p.devices,
                tokens - 2 * _LARGEST_BLOCK,  # vLLM keeps a block for itself
                tokens * p.kv_bytes(options.dtype) // p.ranks,
                arena_bytes // (p.model.kv_bytes(options.dtype, layers=1) * PAGE_SIZE),
                p.held[1] if p.held[1:] else None,
            )
            for p in placed
        },
    )


def _place(
    model: LanguageModel,
    given: Mapping[str, Any],
    device: torch.device,
    speculator: LanguageModel | None,
) -> _Placed:
    ranks = given.get("tensor_parallel_size", 1)
    devices: list[int] = []
    if not isinstance(ranks, int) or ranks < 1:
        raise InputError(f"tensor_parallel_size of {model.name} must be a positive integer")
    if device.type == "cuda":
        devices = given.get("device_ids") or list(range(device.index, device.index + ranks))
        if not isinstance(devices, list) or [type(each) for each in devices] != [int] * ranks:
            raise InputError(f"device_ids of {model.name} must list one GPU's number for each rank")
    # vLLM would split a speculator over the same ranks, which its few heads seldom allow.
    held = [model, speculator] if speculator and ranks == 1 else [model]
    return _Placed(model, ranks, devices, max(ranks // model.shape.heads, 1), held)


def _weight_bytes(model: LanguageModel, dtype: torch.dtype) -> int:
    stored = sum(path.stat().st_size for path in model.folder.glob("*.safetensors"))
    return stored * dtype.itemsize // (model.config.dtype or dtype).itemsize
