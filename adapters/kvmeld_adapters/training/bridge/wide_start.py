"""A wide bridge in closed form: it maps the sharer's KV to what the receiver forms on that text.

Each encoder is a reduced-rank ridge regression, on what the encoders before it left unexplained.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kvmeld_adapters.draft_kv.wide import WideBridge
from kvmeld_adapters.training.bridge.warm_start import Paired, Ridge, receivers_kv, without_key_norm
from kvmeld_adapters.training.recipe import WarmStart
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder

_CHUNK_TOKENS = 2048
_SMALLEST_SCALE = 1e-4


@torch.no_grad()
def fit(
    bridge: WideBridge, receiver: Decoder, batches: Iterable[Sequence[Paired]], how: WarmStart
) -> None:
    """Set every weight. The tokens of all the batches are held in memory."""
    layers, messages, formed, aligned, start = bridge.receiver_layers, [], [], [], 0
    for batch in batches:
        formed.append(_as_rows(receivers_kv(receiver, batch, layers)))
        for _, message, same in batch:
            messages.append(message)
            aligned += [start + index for index, _ in same]
            start += len(message.ids)
    wanted = torch.cat(formed)  # [aligned tokens, 2, layers * width]
    sent = torch.cat([message.kv for message in messages], dim=2).to(receiver.device)
    del formed
    _set_units(bridge, sent, wanted)
    wanted.sub_(bridge.output_mean.to(wanted)).div_(bridge.output_scale.to(wanted))
    features = bridge.standardise(sent)
    del sent

    ids = torch.tensor([token for message in messages for token in message.ids])[aligned]
    _fit_encoders(bridge, features, aligned, wanted, ids.to(receiver.device), how.ridge)
    codes = bridge.encode(features)
    pairs = bridge.with_previous(codes, [len(message.ids) for message in messages])
    bridge.key_map.copy_(_ridge(pairs[aligned], wanted[:, 0]).solve(how.ridge))
    bridge.value_map.copy_(_ridge(codes[aligned], wanted[:, 1]).solve(how.ridge))

    # A head with nothing to read attends to the first token, whose key the null entry starts from.
    (first,) = dense.capture(receiver, [dense.Item(batch[0][0].prompt[:1])], layers, False)
    sink = _as_rows(without_key_norm(receiver, first, layers))[0, 0]
    bridge.null_key.copy_((sink - bridge.output_mean[0]) / bridge.output_scale[0])
    bridge.gate_logit.fill_(how.gate_logit)


def _as_rows(kv: Tensor) -> Tensor:
    return kv.permute(2, 1, 0, 3, 4).flatten(2)


def _set_units(bridge: WideBridge, sent: Tensor, wanted: Tensor) -> None:
    """Inputs are scaled one by one. Outputs are scaled by head, which keeps their proportions."""
    for source, kv in enumerate(sent):
        scale, mean = torch.std_mean(kv.transpose(0, 1).flatten(1).float(), 0, correction=0)
        bridge.input_mean[source], bridge.input_scale[source] = mean, scale
    for half in range(2):
        variance, bridge.output_mean[half] = torch.var_mean(
            wanted[:, half].float(), 0, correction=0
        )
        by_head = variance.view(bridge.gate_logit.numel(), -1)
        bridge.output_scale[half] = by_head.mean(1, True).sqrt().expand_as(by_head).flatten()
    for scale in (bridge.input_scale, bridge.output_scale):
        scale.clamp_(min=_SMALLEST_SCALE)


def _fit_encoders(
    bridge: WideBridge,
    features: Tensor,
    aligned: list[int],
    wanted: Tensor,
    ids: Tensor,
    ridge: float,
) -> None:
    # Rare tokens weigh more in the token's code: they are the ones that cannot be guessed.
    rarity = torch.bincount(ids)[ids][:, None].float() ** -0.25
    rarity = (rarity / rarity.square().mean().sqrt()).to(wanted.dtype)
    residual = wanted.flatten(1).clone()
    for source, encoder in enumerate([bridge.token_encoder, *bridge.context_encoders]):
        x = features[source, aligned]
        fitted = _ridge(x, residual) if source else _ridge(x * rarity, residual * rarity)
        directions = fitted.directions(ridge, len(encoder))
        encoder[: len(directions)] = directions
        codes = x @ encoder.to(x.dtype).T
        residual.addmm_(codes, _ridge(codes, residual).solve(ridge).to(x.dtype).T, alpha=-1)


def _ridge(x: Tensor, y: Tensor) -> Ridge:
    ridge = Ridge()
    for part in zip(x.split(_CHUNK_TOKENS), y.split(_CHUNK_TOKENS), strict=True):
        ridge.add(*part)
    return ridge
