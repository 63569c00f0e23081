"""Answers that must be JSON, through llguidance."""

import json
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel

if TYPE_CHECKING:  # the engines run without it, until a request has a schema or log-probabilities
    from llguidance import LLTokenizer

# A model that has lost its way would otherwise fill its answer with spaces. In llguidance
# 1.7, which vLLM pins, the pattern may repeat, so only `max_tokens` stops that.
_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[\x20\x0A\x09]{1,24}"}}


@cache
def vocabulary(model: LanguageModel) -> "LLTokenizer":
    """Every token's bytes. The first call takes up to a second."""
    from llguidance import LLTokenizer

    size = max(model.config.vocab_size, len(model.tokenizer.hf))
    return LLTokenizer(model.tokenizer.backend.to_str(), size, sorted(model.end_ids))


def checked_schema(model: LanguageModel, schema: dict[str, Any]) -> str:
    """A schema as `Sampling` takes it."""
    text = json.dumps(schema | _OPTIONS)
    matcher = Constraint(model, text).matcher
    matcher.compute_bitmask()
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0]
        raise InputError(f"the schema cannot be enforced: {reason:.300}")
    return text


class Constraint:
    """One answer's place in its schema."""

    def __init__(self, model: LanguageModel, schema: str) -> None:
        from llguidance import LLMatcher

        try:
            grammar = LLMatcher.grammar_from_json_schema(schema)
        except ValueError as error:
            raise InputError(f"the schema cannot be read: {error}") from error
        self.matcher = LLMatcher(vocabulary(model), grammar, log_level=0)

    def allowed(self) -> Tensor:
        """For each token, whether it may come next."""
        packed = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        return torch.from_numpy(np.unpackbits(packed, bitorder="little").view(bool))
