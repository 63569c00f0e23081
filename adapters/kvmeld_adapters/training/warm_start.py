"""A bridge in closed form, before any gradient step.

A side memory has no positions, so it is best read by heads that copy by content. A probe finds
them. Ridge regression then maps the sharer's KV to what the receiver forms on the same text.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.training.examples import Example
from kvmeld_adapters.training.recipe import WarmStart
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder

_PROBE_TOKENS = 64
_BATCH = 16


@torch.no_grad()
def copying_scores(decoder: Decoder, prefix: list[int]) -> list[float]:
    """For each layer, how much its heads attend, without RoPE, to what followed a token before."""
    vocabulary = decoder.config.vocab_size
    order = torch.randperm(vocabulary // 2, generator=torch.Generator().manual_seed(0))
    ids = (order[:_PROBE_TOKENS] + vocabulary // 50).tolist()
    start, middle = len(prefix), len(prefix) + len(ids)
    scores = []

    def observe(layer: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        keys = k[start:middle].repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        logits = torch.einsum("qhd,khd->hqk", q[middle:].float(), keys.float())
        attention = (logits * q.shape[-1] ** -0.5).softmax(-1)
        scores.append(float(attention.diagonal(1, 1, 2).mean()))

    dense.forward(decoder, [prefix + ids + ids], observe=observe)
    return scores


def best_layers(scores: Sequence[float], count: int) -> list[int]:
    return sorted(sorted(range(len(scores)), key=lambda layer: -scores[layer])[:count])


def feature_scale(examples: Sequence[Example]) -> Tensor:
    """Each captured feature's RMS: [layers, 2, 1, heads, head_dim]."""
    squares = sum(example.kv.float().square().sum(2, keepdim=True) for example in examples)
    assert isinstance(squares, Tensor)
    return (squares / sum(example.kv.shape[2] for example in examples)).sqrt().clamp(min=1e-6)


@torch.no_grad()
def fit(
    bridge: Bridge, receiver: Decoder, examples: Sequence[Example], scale: Tensor, how: WarmStart
) -> None:
    """Set the bridge's maps, which then take KV divided by `scale`, and open its gates."""
    layers, _, outputs, inputs = bridge.weight.shape
    gram = bridge.weight.new_zeros(layers, 2, inputs, inputs)
    cross = bridge.weight.new_zeros(layers, 2, inputs, outputs)
    tokens = 0
    for start in range(0, len(examples), _BATCH):
        batch = examples[start : start + _BATCH]
        sent = torch.cat([e.kv[:, :, [i for i, _ in e.same_tokens]] for e in batch], dim=2)
        x = bridge.inputs(sent.to(scale.device) / scale)
        gram += x.mT @ x
        cross += x.mT @ _own_kv(receiver, bridge.receiver_layers, batch)
        tokens += x.shape[2]
    gram.diagonal(0, -2, -1).add_(how.ridge * max(tokens, 1))
    for index in range(layers):
        solution = torch.linalg.solve(gram[index].double(), cross[index].double())
        bridge.weight[index] = solution.mT
    bridge.gate_logit.fill_(how.gate_logit)


def _own_kv(receiver: Decoder, layers: list[int], batch: Sequence[Example]) -> Tensor:
    """What the bridge should give for the paired tokens: [layers, 2, tokens, width]."""
    picked, offset = [], 0
    for example in batch:
        picked += [offset + len(example.context) + i for _, i in example.same_tokens]
        offset += len(example.context) + len(example.target)
    found = []

    def observe(layer: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        if layer in layers:
            # The bridge's keys will pass through the k-norm again, so take its weights out.
            weights = receiver.norm_keys(layer, torch.ones_like(k[:1])).float()
            keys = torch.where(weights == 0, 0, k[picked] / weights)
            found.append(torch.stack([keys, v[picked].float()]).flatten(2))

    dense.forward(receiver, [e.context + e.target for e in batch], observe=observe)
    return torch.stack(found)
