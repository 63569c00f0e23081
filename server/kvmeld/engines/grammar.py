"""Answers that must be JSON, through llguidance.

A schema is compiled once for a request. Its token masks are computed on that request's own
thread, where llguidance releases the GIL, so a hard schema slows only its own answers.
"""

import asyncio
import json
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel

if TYPE_CHECKING:  # the engines run without it, until a request has a schema or log-probabilities
    from llguidance import LLMatcher, LLTokenizer

_WHITESPACE = r"( |\n {0,8}|\n\t{1,4})"  # one space, or one indented line break
_MAX_EXACT_INTEGER = 2**53  # llguidance reads every number as a double
_MAX_LEXER_STATES = 50_000  # for each answer, at 1 to 2 kB each
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


@cache
def vocabulary(model: LanguageModel) -> "LLTokenizer":
    """Every token's bytes. The first call takes up to a second."""
    from llguidance import LLTokenizer

    size = max(model.config.vocab_size, len(model.tokenizer.hf))
    return LLTokenizer(model.tokenizer.backend.to_str(), size, sorted(model.end_ids))


class Grammar:
    """A JSON schema, compiled for one model. Raises `InputError` if it cannot be enforced."""

    def __init__(self, model: LanguageModel, schema: dict[str, Any]) -> None:
        options = {"x-guidance": _whitespace_options()}
        self.schema = json.dumps(_with_exact_numbers(schema) | options, ensure_ascii=False)
        self.lark = f"start: %json {self.schema}"
        # llguidance forces the usual tokens for fixed text. For text such as "<think>", that is a
        # control token, which it then rejects. Without forcing, the model spells the text out.
        if model.tokenizer.spells_control_token(self.schema):
            self.lark = f'%llguidance {{"no_forcing": true}}\n{self.lark}'
        self.start = _matcher(vocabulary(model), self.lark)
        self.start.compute_bitmask()
        if self.start.is_error():
            raise InputError(_reason(self.start))
        self.thread = ThreadPoolExecutor(1, "grammar")  # it ends when this object is dropped

    async def failure(self, tokens: Sequence[int], whole: bool) -> str | None:
        """Why the tokens are not a valid answer or, unless `whole`, the start of one.

        A matcher that reaches one of its limits allows only EOS, so on either engine an answer
        can stop too early.
        """

        def replay() -> str | None:
            matcher = self.start.deep_copy()
            if all(map(matcher.consume_token, tokens)) and matcher.is_accepting():
                return None
            matcher.compute_bitmask()  # which repeats the error, if that is where it arose
            return _reason(matcher) if whole or matcher.is_error() else None

        return await asyncio.wrap_future(self.thread.submit(replay))


class Constraint:
    """One answer's place in its grammar. `allowed` says which tokens may come next."""

    allowed: Future[Tensor]

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self.allowed = grammar.thread.submit(self._begin)

    def advance(self, token: int) -> None:
        self.allowed = self._grammar.thread.submit(self._consume, token)

    def _begin(self) -> Tensor:
        self._matcher = self._grammar.start.deep_copy()
        return self._mask()

    def _consume(self, token: int) -> Tensor:
        self._matcher.consume_token(token)
        return self._mask()

    def _mask(self) -> Tensor:
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return torch.from_numpy(np.unpackbits(packed, bitorder="little").view(bool))


def _matcher(tokenizer: "LLTokenizer", lark: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_lexer_states=_MAX_LEXER_STATES, verbose_errors=False)
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)


def _reason(matcher: "LLMatcher") -> str:
    reason = matcher.get_error().partition("\n   1 | ")[0].partition("\n<")[0]  # less any source
    reason = " ".join(reason.rpartition("failed to compile JSON schema: ")[2].split())
    return f"the schema cannot be enforced: {reason or 'it is too complex':.300}"


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte", slices=[])


def _byte_matcher(schema: dict[str, Any]) -> "LLMatcher":
    """For asking llguidance how it reads a small schema. Each token is one byte."""
    return _matcher(_bytes(), f"start: %json {json.dumps(schema)}")


@cache
def _whitespace_options() -> dict[str, Any]:
    """Options that bound whitespace, so that a model cannot fill its answer with it.

    In llguidance 1.7, which vLLM pins, `whitespace_pattern` may repeat without end. There,
    whitespace is allowed only as part of a separator.
    """
    anywhere = {"whitespace_pattern": _WHITESPACE}
    if not _byte_matcher({"type": "array", "x-guidance": anywhere}).consume_tokens(list(b"[  ")):
        return anywhere
    separators = {"item_separator": f",{_WHITESPACE}?", "key_separator": ": ?"}
    return {"whitespace_flexible": False} | separators


def _with_exact_numbers(value: Any, literal: bool = False) -> Any:
    """Round huge bounds inward, and refuse a number in `const` or `enum` that would be changed."""
    if isinstance(value, list):
        return [_with_exact_numbers(item, literal) for item in value]
    if isinstance(value, dict):
        return {
            key: _exact_bound(item, _INWARD[key])
            if key in _INWARD and isinstance(item, int) and not literal
            else _with_exact_numbers(item, literal or key in ("const", "enum"))
            for key, item in value.items()
        }
    if literal and (isinstance(value, float) or (isinstance(value, int) and _is_huge(value))):
        matcher = _byte_matcher({"const": value, "x-guidance": {"whitespace_flexible": False}})
        if matcher.is_error() or json.loads(matcher.compute_ff_bytes()) != value:
            raise InputError(f"the schema's number {value} would be rounded: give it as a string")
    return value


def _is_huge(number: int) -> bool:
    return abs(number) > _MAX_EXACT_INTEGER


def _exact_bound(bound: int, inward: int) -> float:
    try:
        return math.nextafter(bound, inward * math.inf) if _is_huge(bound) else bound
    except OverflowError as error:
        raise InputError("a bound in the schema is too large for a double") from error
