"""A bridge in closed form, before any gradient step, by ridge regression.

Attending layers map the sharer's KV to what the receiver forms on the same text. Paced layers map
each token's values to those that the receiver's output head reads as that token.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kvmeld_adapters.chat import ChatTokenizer
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.messages import Message
from kvmeld_adapters.training.learner import Example
from kvmeld_adapters.training.recipe import WarmStart
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder


class _Ridge:
    """Fits y = W x, with each feature of x scaled to unit RMS."""

    def __init__(self) -> None:
        self.gram: Tensor | int = 0
        self.cross: Tensor | int = 0
        self.tokens = 0

    def add(self, x: Tensor, y: Tensor) -> None:
        x = x.to(y.device, torch.float32)
        self.gram += x.mT @ x
        self.cross += x.mT @ y.float()
        self.tokens += x.shape[-2]

    def solve(self, ridge: float) -> Tensor:
        assert isinstance(self.gram, Tensor) and isinstance(self.cross, Tensor)
        gram = self.gram.double()
        squares = gram.diagonal(0, -2, -1)
        squares += ridge * squares + 1e-9
        return torch.linalg.solve(gram, self.cross.double()).mT.float()


def same_tokens(
    message: list[int], sharer: ChatTokenizer, receiver: ChatTokenizer
) -> list[tuple[int, int]]:
    """Pairs of (the sharer's, the receiver's) tokens of a text that end at the same character."""
    ended = message[-1:] == [sharer.hf.eos_token_id]
    body = message[: len(message) - ended]
    target = receiver.encode(sharer.decode(body))
    by_end = {end: index for index, (_, end) in enumerate(target.offsets)}
    ends = (len(sharer.decode(body[: i + 1])) for i in range(len(body)))
    pairs = [(i, by_end[end]) for i, end in enumerate(ends) if end in by_end]
    return pairs + [(len(body), len(target.ids))] * ended


Paired = tuple[Example, Message, list[tuple[int, int]]]


@torch.no_grad()
def fit(
    bridge: Bridge,
    receiver: Decoder,
    batches: Iterable[Sequence[Paired]],
    vocabulary: Iterable[Message],
    how: WarmStart,
) -> None:
    """Set the maps and open the gates. `vocabulary` holds every token's first-layer KV."""
    attending, paced = [_Ridge() for _ in bridge.attending_layers], _Ridge()
    spelling, sizes = _spelling(bridge, receiver), []
    for batch in batches:
        sent = torch.cat([m.kv[:, :, [i for i, _ in same]] for _, m, same in batch], dim=2)
        items = [dense.Item(example.prompt + example.target) for example, _, _ in batch]
        formed = zip(
            batch, dense.capture(receiver, items, bridge.receiver_layers, False), strict=True
        )
        picked = [kv[:, :, [len(e.prompt) + i for _, i in same]] for (e, _, same), kv in formed]
        own = dict(zip(bridge.receiver_layers, torch.cat(picked, dim=2).float(), strict=True))
        for layer, ridge in zip(bridge.attending_layers, attending, strict=True):
            keys, values = own[layer]
            # The bridge's keys will pass through the k-norm again, so take its weights out.
            weights = receiver.norm_keys(layer, keys.new_ones(keys.shape[1:])).float()
            wanted = torch.stack([torch.where(weights == 0, 0, keys / weights), values])
            ridge.add(sent[bridge.source(layer)].flatten(2), wanted.flatten(2))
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


def _spelling(bridge: Bridge, receiver: Decoder) -> Tensor:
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
