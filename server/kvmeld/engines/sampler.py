"""Chooses each row's next token. A row's choice depends on its own logits and seed alone."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvmeld.engines.interface import Sampling


class Row(NamedTuple):
    sampling: Sampling
    tokens: Sequence[int]  # the prompt, and all that was sampled so far
    sampled: int = 0  # how many of those were
    allowed: Tensor | None = None  # for each token, whether it may come next

    def uniform(self) -> float:
        seed = self.sampling.seed
        return (random if seed is None else random.Random(f"{seed} {len(self.tokens)}")).random()


def sample(logits: Tensor, rows: Sequence[Row]) -> list[int]:
    if logits.is_cpu and all(row.sampling.is_argmax for row in rows):  # NumPy's is vectorised
        return logits.float().numpy().argmax(-1).tolist()
    logits = logits.to(torch.float32, copy=True)
    random_rows: dict[int, Sampling] = {}
    for index, row in enumerate(rows):
        _adjust(logits[index], row)
        if not row.sampling.greedy:
            random_rows[index] = row.sampling
    chosen = logits.argmax(-1)
    for filtered in (False, True):  # only top-k and top-p pay for a sort
        group = [i for i, s in random_rows.items() if (s.top_k > 0 or s.top_p < 1) == filtered]
        if group:
            draws = [rows[index].uniform() for index in group]
            chosen[group] = _draw(logits[group], [random_rows[i] for i in group], draws, filtered)
    return chosen.tolist()


def _adjust(logits: Tensor, row: Row) -> None:
    """The schema, the bias and the penalties, in vLLM's order."""
    sampling, tokens, sampled, allowed = row
    if allowed is not None:
        logits.masked_fill_(~allowed[: len(logits)].to(logits.device), -torch.inf)
    if sampling.logit_bias:
        ids, biases = zip(*sampling.logit_bias, strict=True)
        logits[list(ids)] += logits.new_tensor(biases)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list(set(tokens)), device=logits.device)
        scores = logits[seen]
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if sampled and (sampling.frequency_penalty or sampling.presence_penalty):
        counts = Counter(tokens[-sampled:])
        frequencies = sampling.frequency_penalty * logits.new_tensor(list(counts.values()))
        logits[list(counts)] -= frequencies + sampling.presence_penalty


def _draw(logits: Tensor, settings: list[Sampling], draws: list[float], filtered: bool) -> Tensor:
    """Invert each row's cumulative distribution at its uniform draw."""
    vocabulary = logits.shape[1]
    columns = [
        (s.temperature, s.top_k or vocabulary, s.top_p, s.min_p, 1 - draw)
        for s, draw in zip(settings, draws, strict=True)
    ]
    temperature, top_k, top_p, min_p, draw = torch.tensor(columns, device=logits.device).T[
        ..., None
    ]
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
    if filtered:
        weights, order = weights.sort(descending=True, stable=True)
        weights *= torch.arange(vocabulary, device=logits.device) < top_k
        mass = weights.cumsum(-1)
        weights[:, 1:] *= mass[:, :-1] < top_p * mass[:, -1:]
    mass = (weights * (weights >= min_p)).cumsum(-1)
    chosen = torch.searchsorted(mass, draw * mass[:, -1:]).clamp(max=vocabulary - 1)
    return (order.gather(1, chosen) if filtered else chosen)[:, 0]
