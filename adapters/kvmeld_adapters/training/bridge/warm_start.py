"""A bridge in closed form, before any gradient step, by ridge regression.

Attending layers map the sharer's KV to what the receiver forms on the same text. Paced layers map
each token's values to those that the receiver's output head reads as that token.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kvmeld_adapters.draft_kv.paper import PaperBridge
from kvmeld_adapters.messages import Message
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.learner import Example
from kvmeld_adapters.training.recipe import WarmStart
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder


class Ridge:
    """Fits y = W x, with each feature of x scaled to unit RMS."""

    def __init__(self) -> None:
        self.gram: Tensor | int = 0
        self.cross: Tensor | int = 0
        self.tokens = 0

    def add(self, x: Tensor, y: Tensor) -> None:
        """Only the Gram matrix needs float32, to stay positive definite."""
        exact = x.to(y.device, torch.float32)
        self.gram += exact.mT @ exact
        self.cross += (x.to(y).mT @ y).float()
        self.tokens += x.shape[-2]

    def solve(self, ridge: float) -> Tensor:
        gram, cross = self._regularised(ridge)
        return torch.linalg.solve(gram, cross.double()).mT.float()

    def directions(self, ridge: float, rank: int) -> Tensor:
        """The `rank` uncorrelated, unit-variance projections of x that best predict y."""
        gram, cross = self._regularised(ridge)
        root = torch.linalg.cholesky(gram).float()
        whitened = torch.linalg.solve_triangular(root, cross, upper=False)
        best = torch.svd_lowrank(whitened, min(rank + 32, *whitened.shape), niter=4)[0][:, :rank]
        return torch.linalg.solve_triangular(root.T, best, upper=True).T * self.tokens**0.5

    def _regularised(self, ridge: float) -> tuple[Tensor, Tensor]:
        assert isinstance(self.gram, Tensor) and isinstance(self.cross, Tensor)
        gram = self.gram.double()
        squares = gram.diagonal(0, -2, -1)
        squares += ridge * squares + 1e-9
        return gram, self.cross


def same_tokens(
    message: list[int], sharer: LanguageModel, receiver: LanguageModel
) -> list[tuple[int, int]]:
    """Pairs of (the sharer's, the receiver's) tokens of a text that end at the same character."""
    ended, decode = message[-1] in sharer.end_ids, sharer.tokenizer.decode
    body = message[: len(message) - ended]
    target = receiver.tokenizer.encode(decode(body))
    by_end = {end: index for index, (_, end) in enumerate(target.offsets)}
    ends = (len(decode(body[: i + 1])) for i in range(len(body)))
    pairs = [(i, by_end[end]) for i, end in enumerate(ends) if end in by_end]
    return pairs + [(len(body), len(target.ids))] * ended


Paired = tuple[Example, Message, list[tuple[int, int]]]


def receivers_kv(receiver: Decoder, batch: Sequence[Paired], layers: list[int]) -> Tensor:
    """What the receiver forms on the messages' text, at the tokens that both models share."""
    items = [dense.Item(example.prompt + example.target) for example, _, _ in batch]
    formed = zip(batch, dense.capture(receiver, items, layers, False), strict=True)
    picked = [kv[:, :, [len(e.prompt) + i for _, i in same]] for (e, _, same), kv in formed]
    return without_key_norm(receiver, torch.cat(picked, dim=2), layers)


def without_key_norm(receiver: Decoder, kv: Tensor, layers: list[int]) -> Tensor:
    """A bridge's keys will pass through the k-norm again, so take its weights out, in place."""
    for layer, keys in zip(layers, kv[:, 0], strict=True):
        weights = receiver.norm_keys(layer, keys.new_ones(keys.shape[1:]))
        keys.copy_(torch.where(weights == 0, 0, keys / weights))
    return kv


@torch.no_grad()
def fit(
    bridge: PaperBridge,
    receiver: Decoder,
    batches: Iterable[Sequence[Paired]],
    vocabulary: Iterable[Message],
    how: WarmStart,
) -> None:
    """Set the maps and open the gates. `vocabulary` holds every token's first-layer KV."""
    attending, paced = [Ridge() for _ in bridge.attending_layers], Ridge()
    spelling, sizes = _spelling(bridge, receiver), []
    for batch in batches:
        sent = torch.cat([m.kv[:, :, [i for i, _ in same]] for _, m, same in batch], dim=2)
        formed = receivers_kv(receiver, batch, bridge.receiver_layers).float()
        own = dict(zip(bridge.receiver_layers, formed, strict=True))
        for layer, ridge in zip(bridge.attending_layers, attending, strict=True):
            ridge.add(sent[bridge.source(layer)].flatten(2), own[layer].flatten(2))
        if bridge.paced_layers:
            sizes.append(torch.stack([own[layer][1].std() for layer in bridge.paced_layers]))
            ids = [m.ids[i] for _, m, same in batch for i, _ in same]
            paced.add(sent[0, 1].flatten(1), spelling[:, ids])
    for index, ridge in enumerate(attending):
        bridge.weight[index] = ridge.solve(how.ridge)
    if bridge.paced_layers:
        for ids, kv in vocabulary:
            paced.add(kv[0, 1].flatten(1), spelling[:, ids])
        size = how.paced_gain * torch.stack(sizes).nanmean(0)[:, None, None]
        bridge.paced_weight.copy_(paced.solve(how.ridge) * size)
    bridge.gate_logit.fill_(how.gate_logit)


def _spelling(bridge: PaperBridge, receiver: Decoder) -> Tensor:
    """Values, of unit size, that raise each token's logit: [paced layers, vocabulary, width]."""
    if not bridge.paced_layers:
        return torch.empty(0)
    head = receiver.model.get_output_embeddings().weight.float()
    directions = (head - head.mean(0)) * receiver.model.get_decoder().norm(torch.ones_like(head[0]))
    _, heads, head_dim = receiver.shape
    spelled = []
    for layer in bridge.paced_layers:
        output = receiver.layers[layer].self_attn.o_proj.weight.float()
        written = output.view(len(output), heads, -1, head_dim).sum(2).flatten(1)
        values = directions @ torch.linalg.pinv(written).T
        spelled.append(values / values.std())
    return torch.stack(spelled)
