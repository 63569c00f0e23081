"""The cache-enrichment oracle: is a question's KV better for having followed worked examples?"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvmeld.audit.cases import Case, with_letters
from kvmeld.audit.studies.scoring import right_answers
from kvmeld.audit.summary import Json
from kvmeld_adapters.chat import Messages
from kvmeld_adapters.data.row import LETTERS
from kvmeld_adapters.meter import Meter
from kvmeld_adapters.models import LanguageModel
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder


def as_turns(shots: Sequence[Case]) -> Messages:
    turns = []
    for row, request, _ in shots:
        answer = f"{request.prefix} {LETTERS[row.correct]}"
        turns += [request.conversation[-1], {"role": "assistant", "content": answer}]
    return turns


def enrichment(
    model: LanguageModel, decoder: Decoder, cases: Sequence[Case], shots: Messages, meter: Meter
) -> Json:
    """Accuracy with the enriched KV at every layer, at each alone, and at the best or worst k."""
    depth = model.shape.layers

    def accuracies(masks: Tensor, few_shot: bool) -> np.ndarray:
        results = []
        for case in cases:
            results.append(_row(model, decoder, case, shots, masks, few_shot))
            meter.advance(1)
        return 100 * np.mean(results, axis=0)

    meter.begin("Cache enrichment", 2 * len(cases))
    masks = torch.cat([torch.zeros(1, depth), torch.ones(1, depth), torch.eye(depth)])
    direct, oracle, *single, few_shot = accuracies(masks.bool(), True).tolist()
    ranks = torch.tensor(single).argsort(descending=True, stable=True).argsort()
    counts = torch.arange(1, depth + 1)[:, None]
    both = accuracies(torch.cat([ranks < counts, ranks >= depth - counts]), False).tolist()
    whole = {"direct": direct, "few_shot": few_shot, "oracle": oracle}
    return whole | {"by_layer": single, "best_k": both[:depth], "worst_k": both[depth:]}


def _row(
    model: LanguageModel,
    decoder: Decoder,
    case: Case,
    shots: Messages,
    masks: Tensor,
    few_shot: bool,
) -> list[bool]:
    request, letters = with_letters(case, model.tokenizer)
    *system, question = request.conversation
    short, long = (
        model.tokenizer.render([*system, *turns, question], request.prefix).ids
        for turns in ((), shots)
    )
    # Starting below position 0 puts the question where it stands in the short prompt.
    positions = list(range(len(short) - len(long), len(short)))
    items = [dense.Item(short[:-1]), dense.Item(long[:-1], 0, positions[:-1])]
    plain, rich = dense.capture(decoder, items, list(range(model.shape.layers)))
    moved = len(long) - len(short)
    start = max((i + 1 for i in range(len(short)) if short[i] != long[i + moved]), default=0)
    oracle = torch.cat([plain[:, :, :start], rich[:, :, start + moved :]], dim=2)
    chosen = masks.to(plain.device)[:, :, None, None, None, None]
    variants = [dense.Item(short, 1, resume=torch.where(mask, oracle, plain)) for mask in chosen]
    variants += [dense.Item(long, 1, positions, rich)] * few_shot
    return right_answers(decoder, variants, letters, case.row.correct)
