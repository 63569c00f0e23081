"""Chooses each row's next token. A row's choice depends on its own logits and seed alone."""

import torch
from torch import Tensor

from kvmeld.engines.embedded.scheduler import Sequence
from kvmeld.engines.interface import Sampling


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    logits = logits.to(torch.float32, copy=True)
    random_rows: dict[int, Sampling] = {}
    for row, sequence in enumerate(sequences):
        sampling = sequence.job.sampling
        assert sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.tensor(list(set(sequence.tokens)), device=logits.device)
            scores = logits[row, seen]
            logits[row, seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
        if not sampling.greedy:
            random_rows[row] = sampling
    tokens = logits.argmax(-1)
    for filtered in (False, True):  # only top-k and top-p pay for a sort
        rows = [row for row, s in random_rows.items() if (s.top_k > 0 or s.top_p < 1) == filtered]
        if rows:
            draws = [sequences[row].random.random() for row in rows]
            tokens[rows] = _draw(logits[rows], [random_rows[r] for r in rows], draws, filtered)
    return tokens.tolist()


def _draw(logits: Tensor, settings: list[Sampling], draws: list[float], filtered: bool) -> Tensor:
    """Invert each row's cumulative distribution at its uniform draw."""
    vocabulary = logits.shape[1]
    columns = [
        (s.temperature, min(s.top_k or vocabulary, vocabulary), s.top_p, s.min_p, 1 - draw)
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
