import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvmeld.engines.interface import Sampling
from kvmeld.engines.sampler import Row, sample

LOGITS = torch.tensor([[0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -3.0]])
PROMPT = [1, 2]


def frequencies(draws=4000, **settings):
    rows = [Row(Sampling(1, seed=s, **settings), PROMPT) for s in range(draws)]
    tokens = torch.tensor(sample(LOGITS.expand(draws, -1), rows))
    return tokens.bincount(minlength=LOGITS.shape[1]) / draws


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        ({"top_k": 3, "top_p": 0.75}, [TopKLogitsWarper(3), TopPLogitsWarper(0.75)]),
        ({"top_p": 0.7, "min_p": 0.3}, [TopPLogitsWarper(0.7), MinPLogitsWarper(0.3)]),
        ({"repetition_penalty": 2.0}, [RepetitionPenaltyLogitsProcessor(2.0)]),
    ],
)
def test_the_distribution_is_transformers(settings, processors):
    logits = LOGITS.clone()
    for processor in processors:
        logits = processor(torch.tensor([PROMPT]), logits)
    expected, actual = logits.softmax(-1)[0], frequencies(**{"temperature": 1.0} | settings)
    torch.testing.assert_close(actual, expected, atol=0.025, rtol=0)
    assert not actual[expected == 0].any()


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1e-300}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}],
)
def test_the_limits_are_greedy(settings):
    assert frequencies(50, **{"temperature": 1.0} | settings)[1] == 1
