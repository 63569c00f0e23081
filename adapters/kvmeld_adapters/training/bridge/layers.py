"""Which layers a bridge joins.

A side memory has no positions, so it is best read by heads that copy by content. A probe finds
them in both models.
"""

import logging
import math

import torch
from torch import Tensor

from kvmeld_adapters.config import WideShape, WideSizes
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel, can_share_ids
from kvmeld_adapters.training.recipe import BridgePlan, WidePlan
from kvmeld_adapters.training.setting import Setting
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder
from kvmeld_kernels.rope import Rope, unrotate

log = logging.getLogger(__name__)

_PROBE_TOKENS = 64


def choose_layers(
    plan: BridgePlan, sharer: LanguageModel, receiver: LanguageModel, setting: Setting
) -> tuple[dict[int, int], list[int]]:
    """The layer map, and the paced layers in it. Those read the sharer's first: its tokens."""
    depth, layer_map = receiver.shape.layers, plan.layer_map
    if not layer_map:
        count = min(plan.layers, sharer.shape.layers, depth)
        chosen = (
            _probed(model, count, setting) if plan.warm_start else _spaced(model, count)
            for model in (receiver, sharer)
        )
        layer_map = dict(zip(*chosen, strict=True))
    elif max(layer_map) >= depth or max(layer_map.values()) >= sharer.shape.layers:
        raise InputError(
            f"bridge.layer_map names a missing layer: the receiver has {depth}, "
            f"and the sharer {sharer.shape.layers}"
        )
    paced = sorted(set(range(depth)) - set(layer_map))[::-1][: plan.paced]
    if paced and (plan.source == "prompt" or not can_share_ids(sharer, receiver)):
        log.info("No layer is paced: that needs a draft in the receiver's own tokens")
        paced = []
    return dict(sorted((layer_map | dict.fromkeys(paced, 0)).items())), sorted(paced)


def choose_wide_layers(
    plan: WidePlan, sharer: LanguageModel, receiver: LanguageModel, setting: Setting
) -> WideShape:
    """The receiver's upper layers read the sharer's first, and those where it copies most."""
    depth, count = receiver.shape.layers, min(plan.sharer_layers, sharer.shape.layers)
    return WideShape(
        sharer_layers=sorted({0, *_probed(sharer, count, setting)}),
        receiver_layers=list(range(depth - math.ceil(depth * plan.receiver_share), depth)),
        **plan.model_dump(include=set(WideSizes.model_fields)),
    )


def _spaced(model: LanguageModel, count: int) -> list[int]:
    """The paper's: every second layer, up to the fourth from the end."""
    depth = model.shape.layers
    return list(
        range(depth - 2 - 2 * count, depth - 3, 2) if depth >= 2 * count + 2 else range(count)
    )


def _probed(model: LanguageModel, count: int, setting: Setting) -> list[int]:
    def probe(_: list[int]) -> list[dict[str, Tensor]]:
        prefix = model.tokenizer.render([{"role": "user", "content": "Hello."}]).ids
        decoder = model.load_hooked(setting.device, setting.dtype)
        return [{"scores": _copying_scores(decoder, prefix)}]

    (entry,) = setting.cache.fetch([("probe", model.fingerprint, str(setting.dtype))], probe)
    return sorted(entry["scores"].topk(count).indices.tolist())


@torch.no_grad()
def _copying_scores(decoder: Decoder, prefix: list[int]) -> Tensor:
    """For each layer, how much its heads attend, without RoPE, to what followed a token before."""
    vocabulary = decoder.config.vocab_size
    order = torch.randperm(vocabulary // 2, generator=torch.Generator().manual_seed(0))
    ids = (order[:_PROBE_TOKENS] + vocabulary // 50).tolist()
    start, middle = len(prefix), len(prefix) + len(ids)
    scores = []

    def observe(layer: int, q: Tensor, k: Tensor, v: Tensor, rope: Rope) -> None:
        q, k = unrotate(q, rope).float(), unrotate(k, rope).float()
        keys = k[start:middle].repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        logits = torch.einsum("qhd,khd->hqk", q[middle:], keys) * q.shape[-1] ** -0.5
        scores.append(logits.softmax(-1).diagonal(1, 1, 2).mean())

    dense.forward(decoder, [dense.Item(prefix + ids + ids)], observe=observe)
    return torch.stack(scores)
