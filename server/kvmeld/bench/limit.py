"""The least time that a request could take here, by this machine's bandwidth and arithmetic."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from kvmeld.bench.workloads import Sizes
from kvmeld.methods.pair import Pair
from kvmeld_adapters.models import LanguageModel
from kvmeld_kernels.linear import FrozenLinear

_WIDTH, _LAYERS = 8192, 8  # together, far larger than any cache


class Machine(NamedTuple):
    bytes_per_second: float
    flops: float

    def seconds(self, size: float, operations: float) -> float:
        return max(size / self.bytes_per_second, operations / self.flops)


@torch.inference_mode()
def measure(device: torch.device, dtype: torch.dtype) -> Machine:
    """The best of several runs of the engine's own products, on one row and on many."""
    linear = nn.Linear(_WIDTH, _WIDTH, False, "meta", dtype).to_empty(device=device)
    weight = torch.randn(16, _WIDTH, dtype=dtype, device=device).repeat(_WIDTH // 16, 1)
    layers = []
    for _ in range(_LAYERS):
        linear.weight.data = weight.clone()
        layers.append(FrozenLinear(linear))
    rows = weight[: _WIDTH if device.type == "cuda" else 512]
    streaming = _best(lambda: [layer(rows[:1]) for layer in layers][-1])
    multiplying = _best(lambda: layers[0](rows))
    return Machine(_LAYERS * weight.nbytes / streaming, 2 * len(rows) * _WIDTH**2 / multiplying)


def _best(work: Callable[[], torch.Tensor]) -> float:
    def once() -> float:
        start = time.perf_counter()
        float(work()[0, 0])
        return time.perf_counter() - start

    return min(once() for _ in range(5))


def least_seconds(
    machine: Machine, pair: Pair, dtype: torch.dtype, method: str, sizes: Sizes, requests: int
) -> float:
    """For that many requests at once, without speculation or a prefix cache, which can beat it."""
    prompt, answer, draft = sizes

    def run(model: LanguageModel, read: int, written: int) -> float:
        config, size = model.config, dtype.itemsize
        head = config.vocab_size * config.hidden_size
        body = model.weight_bytes(torch.int8) - head * (1 if config.tie_word_embeddings else 2)
        attending = 4 * model.shape.layers * config.num_attention_heads * model.shape.head_dim
        context = read + written / 2
        prefill = machine.seconds(body * size, requests * read * (2 * body + attending * read / 2))
        step = machine.seconds(
            (body + head) * size + requests * context * model.kv_bytes(dtype),
            requests * (2 * (body + head) + attending * context),
        )
        return prefill + max(written - 1, 0) * step

    if method in ("receiver_only", "route", "sharer_only"):
        return run(pair.sharer if method == "sharer_only" else pair.receiver, prompt, answer)
    seconds = 0.0 if method == "c2c" else run(pair.sharer, prompt, draft)
    prompt += draft if method in ("t2t", "t_c2c") else 0
    for link in pair.fusers if method in ("c2c", "t_c2c") else ():
        weights = sum(weight.numel() for weight in link.adapter.for_serving().parameters())
        fusing = machine.seconds(weights * dtype.itemsize, 2 * weights * prompt * requests)
        seconds += run(link.sharer, prompt, 0) + fusing
    return seconds + run(pair.receiver, prompt, answer)
