"""What fusing does: effective rank, gates and head weights, and replacing part of the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvmeld.audit.cases import Case, with_letters
from kvmeld.audit.studies.scoring import right_answers
from kvmeld.audit.summary import Json
from kvmeld.methods.pair import Pair
from kvmeld_adapters.c2c.alignment import plan_prompt
from kvmeld_adapters.c2c.forward import fuse_prompts, leading
from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.meter import Meter
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder

_SHARES = np.linspace(0, 1, 11).tolist()


class LastLayers(NamedTuple):
    """Both models' last layers for one row's fused tokens: [2, tokens, width]."""

    sharer: Tensor
    receiver: Tensor


def effective_rank(gram: Tensor) -> Tensor:
    """The exponential of the entropy of a matrix's singular values, from its Gram matrix."""
    singular = torch.linalg.eigvalsh(gram.double()).clamp(min=0).sqrt()
    return torch.special.entr(singular / singular.sum(-1, keepdim=True)).sum(-1).exp()


def fusion(
    pair: Pair,
    fuser: Fuser,
    sharer: Decoder,
    receiver: Decoder,
    cases: Sequence[Case],
    meter: Meter,
) -> tuple[Json, list[LastLayers]]:
    grams: dict[str, Tensor] = {}
    replaced, last_layers, weights = [], [], []
    if fuser.config.form != "project":
        fuser.weight_out.register_forward_hook(
            lambda *call: weights.append(call[2].float().sigmoid())
        )
    meter.begin("Fusion", len(cases))
    for case in cases:
        request, letters = with_letters(case, pair.receiver.tokenizer)
        plan = plan_prompt(
            pair.sharer, pair.receiver, pair.aligner, request.conversation, request.prefix
        )
        (theirs,), (own,) = (
            dense.capture(decoder, [leading(tokens, end)], list(range(decoder.shape.layers)))
            for decoder, tokens, end in (
                (sharer, plan.sharer, plan.sharer_end),
                (receiver, plan.receiver, plan.fused[-1].end),
            )
        )
        sections = plan.sections_of(theirs, plan)
        sent = [section[fuser.sharer_layers] for section in sections]
        (fused,) = fuse_prompts(receiver, [plan], [sent], fuser)
        places = [i for start, end, _ in plan.fused for i in range(start, end)]
        caches = {
            "sharer": torch.cat(sections, 2),
            "receiver": own[:, :, places],
            "fused": fused[:, :, places],
        }
        flat = {name: kv.flatten(3).float() for name, kv in caches.items()}
        grams = {name: grams.get(name, 0) + x.mT @ x for name, x in flat.items()}
        last_layers.append(
            LastLayers(flat["sharer"][-1].cpu().clone(), flat["receiver"][-1].cpu().clone())
        )
        variants = []
        for order in (places, places[::-1]):
            for share in _SHARES:
                kv, chosen = own.clone(), order[: round(share * len(order))]
                kv[:, :, chosen] = fused[:, :, chosen]
                variants.append(dense.Item(plan.receiver.ids, 1, plan.receiver.positions, kv))
        replaced.append(right_answers(receiver, variants, letters, case.row.correct))
        weights[:] = [torch.cat(weights, 1)[:, -4096:]] if weights else []  # the latest tokens'
        meter.advance(1)
    former, latter = (100 * np.mean(replaced, axis=0)).reshape(2, -1).tolist()
    ranks = {name: effective_rank(gram).mean(0).tolist() for name, gram in grams.items()}
    return {
        "effective_rank": {name: {"keys": k, "values": v} for name, (k, v) in ranks.items()},
        "layers": sorted(fuser.config.layer_map),
        "gates": (fuser.gate_logit > 0).view(-1, 2).T.int().tolist(),  # keys', then values'
        "head_weights": weights[0].mean(1).unflatten(0, (-1, 2)).movedim(0, 2).tolist()
        if weights
        else None,
        "replacement": {"shares": _SHARES, "former": former, "latter": latter},
    }, last_layers
