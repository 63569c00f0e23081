"""Which tokens each model reads, and which of them are fused.

Across tokenizers, the authors pad the shorter model's template sections and mask the pads. No
query ever reads a pad, so here each is only a gap in the positions.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kvmeld_adapters.chat import ChatTokenizer, Messages, Prompt
from kvmeld_adapters.config import Alignment
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel


class Section(NamedTuple):
    """The receiver's tokens `start` to `end` are fused with the sharer's from `source` on."""

    start: int
    end: int
    source: int


@dataclass
class Tokens:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)

    def extend(self, ids: list[int], position: int) -> None:
        self.ids += ids
        self.positions += range(position, position + len(ids))


class Plan(NamedTuple):
    receiver: Tokens
    sharer: Tokens
    fused: list[Section]  # in order; never the last token

    @property
    def sharer_end(self) -> int:
        """How many of the sharer's tokens must be computed."""
        start, end, source = self.fused[-1]
        return source + end - start

    def sections_of(self, kv: Tensor, made_for: "Plan") -> list[Tensor]:
        """Cut a sharer's KV into what each section fuses.

        In a control, it was made for another prompt, and is cut short or repeated to fit this one.
        """
        own = [kv[:, :, source : source + end - start] for start, end, source in made_for.fused]
        lengths = [end - start for start, end, _ in self.fused]
        if lengths == [part.shape[2] for part in own]:
            return own
        joined = torch.cat(own, dim=2)
        return list(joined[:, :, torch.arange(sum(lengths)) % joined.shape[2]].split(lengths, 2))


def unaligned(prompt: Prompt, prefix_tokens: int) -> Plan:
    """The sharer reads the receiver's ids. The answer's prefix, or the last token, is unfused."""
    tokens = Tokens(prompt.ids, list(range(len(prompt.ids))))
    end = len(prompt.ids) - max(prefix_tokens, 1)
    return Plan(tokens, tokens, [Section(0, end, 0)] if end > 0 else [])


def plan_prompt(
    sharer: LanguageModel,
    receiver: LanguageModel,
    aligner: "Aligner | None",
    messages: Messages,
    prefix: str,
    render: Callable[[LanguageModel, Messages, str], Prompt] | None = None,
) -> Plan:
    render = render or (lambda model, *text: model.tokenizer.render(*text))
    prompt = render(receiver, messages, prefix)
    if not aligner:
        return unaligned(prompt, len(receiver.tokenizer.encode(prefix).ids))
    return aligner.plan(messages, prefix, prompt, render(sharer, messages, prefix))


class Aligner:
    """Gives the sharer its own template, and one token for each of the receiver's in messages."""

    def __init__(self, receiver: ChatTokenizer, sharer: ChatTokenizer, strategy: Alignment) -> None:
        self._receiver, self._sharer, self._strategy = receiver.hf, sharer.hf, strategy
        self._encode = sharer.encode
        self._special = {
            i for i, token in receiver.hf.added_tokens_decoder.items() if token.special
        }
        self.translate = cache(self._translate)

    def plan(self, messages: Messages, prefix: str, ours: Prompt, theirs: Prompt) -> Plan:
        """`ours` and `theirs` are the receiver's and the sharer's rendering of the same request."""
        contents = [text for text in (*(m["content"] for m in messages), prefix) if text.strip()]
        plan, position = Plan(Tokens(), Tokens(), []), 0
        sections = zip(_split(ours, contents), _split(theirs, contents), strict=True)
        for index, (own, other) in enumerate(sections):
            if index % 2 and own:
                other = [self.translate(token) for token in own]
                start = len(plan.receiver.ids)
                if start + len(own) < len(ours.ids):
                    plan.fused.append(Section(start, start + len(own), len(plan.sharer.ids)))
            plan.receiver.extend(own, position)
            plan.sharer.extend(other, position)
            position += max(len(own), len(other))
        return plan

    def _translate(self, token: int) -> int:
        receiver, sharer = self._receiver, self._sharer
        unknown = sharer.unk_token_id or 0
        if token in self._special:
            for role in ("unk", "bos", "eos", "pad"):
                counterpart = _special_id(sharer, role)
                if token == _special_id(receiver, role) and counterpart is not None:
                    return counterpart
            twin = sharer.backend_tokenizer.token_to_id(receiver.convert_ids_to_tokens(token))
            return unknown if twin is None else twin
        text = receiver.decode([token], clean_up_tokenization_spaces=False)
        candidates = self._encode(text).ids or [unknown]
        if self._strategy == "first":
            return candidates[0]
        return max(candidates, key=lambda candidate: len(sharer.decode([candidate])))


def _special_id(tokenizer: object, role: str) -> int | None:
    index = getattr(tokenizer, f"{role}_token_id")
    return _special_id(tokenizer, "eos") if index is None and role == "pad" else index


def _split(prompt: Prompt, contents: list[str]) -> list[list[int]]:
    """Cut the ids into template, message, template, ..., template. Any part may be empty."""
    starts, ends = ([offsets[side] for offsets in prompt.offsets] for side in (0, 1))
    cuts, cursor = [0], 0
    for content in contents:
        start, cursor = _find(prompt.text, content, cursor)
        cuts.append(max(cuts[-1], bisect_right(ends, start)))
        cuts.append(max(cuts[-1], bisect_left(starts, cursor)))
    return [prompt.ids[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)]


def _find(text: str, content: str, cursor: int) -> tuple[int, int]:
    """Prefer an occurrence that a control token, or the end, follows. A template may trim."""
    for haystack, follower in ((text + "<", "<"), (text, "")):
        found = [(haystack.find(c + follower, cursor), len(c)) for c in (content, content.strip())]
        if spans := [(start, start + length) for start, length in found if start >= 0]:
            return min(spans, key=lambda span: span[0])
    raise InputError("a chat template rewrote a message, so the two prompts cannot be aligned")
