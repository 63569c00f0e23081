"""Each method as its paper runs it: transformers, uncompiled, one request at a time.

This is the benchmarks' baseline and the tests' oracle. It shares the adapters and the token plan
with the server, and nothing of the hook or the engines: it pads and masks where they leave gaps,
and runs the sharer a second time where they capture.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, LlamaForCausalLM, RepetitionPenaltyLogitsProcessor

from kvmeld.methods.c2c import make_plan
from kvmeld.methods.pair import Pair
from kvmeld.request import ChatRequest
from kvmeld_adapters.c2c.alignment import Tokens

# Newer versions of transformers renamed the argument.
_CACHE = "cache" if "cache" in signature(LlamaForCausalLM.forward).parameters else "past_key_values"


class Answer(NamedTuple):
    tokens: list[int]  # greedy, and continuing past EOS
    logits: Tensor  # for the first token
    first_token_at: float  # by `time.perf_counter`
    draft: list[int]


class Plain:
    def __init__(self, pair: Pair, device: torch.device, dtype: torch.dtype) -> None:
        self.pair, self.device = pair, device
        self.receiver = pair.receiver.load(device, dtype)
        self.sharers = [link.sharer.load(device, dtype) for link in pair.links]
        self.units = [  # the authors run one small network at a time
            [link.adapter.select([index]) for index in range(len(link.adapter.units))]
            for link in pair.fusers
        ]

    @torch.inference_mode()
    def answer(self, request: ChatRequest) -> Answer:
        assert request.max_tokens
        method = request.method or self.pair.methods[0]
        if method == "c2c":
            return self._c2c(request, request.max_tokens)
        if method == "sharer_only":
            tokenizer = self.pair.links[0].sharer.tokenizer
            ids = tokenizer.render(self.pair.sharer_conversation(request), request.prefix).ids
            return self._generate(self.sharers[0], ids, request.max_tokens)
        ids = self.pair.receiver.tokenizer.render(request.conversation, request.prefix).ids
        with ExitStack() as hooks:
            draft = self._attach_draft(request, hooks) if method == "draft_kv" else []
            return self._generate(self.receiver, ids, request.max_tokens)._replace(draft=draft)

    def _forward(self, model: Any, ids: list[int], cache: Any, mask: list[int] | None) -> Tensor:
        """`mask` covers the prompt; whatever follows it is visible."""
        length = cache.get_seq_length() + len(ids)
        visible = mask and torch.tensor([(mask + [1] * length)[:length]], device=self.device)
        tensor = torch.tensor([ids], device=self.device)
        output = model(tensor, attention_mask=visible, logits_to_keep=1, **{_CACHE: cache})
        return output.logits[0, -1]

    def _generate(
        self,
        model: Any,
        ids: list[int],
        count: int,
        cache: Any = None,
        mask: list[int] | None = None,
        adjust: Callable[[list[int], Tensor], Tensor] = lambda tokens, logits: logits,
        stops: tuple[int, ...] = (),
    ) -> Answer:
        cache = DynamicCache() if cache is None else cache
        logits = self._forward(model, ids, cache, mask)
        tokens = [int(adjust([], logits).argmax())]
        answer = Answer(tokens, logits, time.perf_counter(), [])
        while len(tokens) < count and tokens[-1] not in stops:
            logits = self._forward(model, tokens[-1:], cache, mask)
            tokens.append(int(adjust(tokens, logits).argmax()))
        return answer

    def _c2c(self, request: ChatRequest, count: int) -> Answer:
        plan = make_plan(self.pair, request, lambda model, *text: model.tokenizer.render(*text))
        (ids, mask), (sharer_ids, sharer_mask) = _padded(plan.receiver), _padded(plan.sharer)
        cache, shared = DynamicCache(), [DynamicCache() for _ in self.sharers]
        for sharer, sharer_cache in zip(self.sharers, shared, strict=True):
            self._forward(sharer, sharer_ids, sharer_cache, sharer_mask)
        for section in plan.fused:
            start = plan.receiver.positions[section.start]
            span = slice(start, start + section.end - section.start)
            self._forward(self.receiver, ids[cache.get_seq_length() : span.stop], cache, mask)
            unfused = [
                [_entries(cache, i, h, span).clone() for h in (0, 1)] for i in range(len(cache))
            ]
            for units, sharer_cache in zip(self.units, shared, strict=True):
                for unit in units:
                    ((layer, half),) = unit.units
                    own = _entries(cache, layer, half, span)
                    sent = _entries(sharer_cache, unit.config.layer_map[layer], half, span)
                    seen = unfused[layer][half] if self.pair.parallel else own
                    own += unit.additions(sent[None], seen[None])[0]
        return self._generate(self.receiver, ids[cache.get_seq_length() :], count, cache, mask)

    def _attach_draft(self, request: ChatRequest, hooks: ExitStack) -> list[int]:
        """Draft, encode the draft in a second pass, and make the receiver read it."""
        assert self.pair.bridge
        sharer, bridge, model = self.pair.bridge.sharer, self.pair.bridge.adapter, self.sharers[0]
        prompt = sharer.tokenizer.render(self.pair.sharer_conversation(request)).ids
        penalize = RepetitionPenaltyLogitsProcessor(
            float(sharer.generation.repetition_penalty or 1)
        )

        def adjust(tokens: list[int], logits: Tensor) -> Tensor:
            seen = torch.tensor([prompt + tokens], device=self.device)
            return penalize(seen, logits[None].float())

        eos, pad = sharer.tokenizer.hf.eos_token_id, sharer.tokenizer.hf.pad_token_id
        cap = request.max_draft_tokens or bridge.config.max_draft_tokens
        draft = self._generate(model, prompt, cap, adjust=adjust, stops=(eos, pad)).tokens
        draft = draft[:-1] if draft[-1] == pad != eos else draft
        if not draft:
            return draft

        captured = []

        def capture(attention: Any, args: Any, kwargs: dict[str, Any]) -> None:
            hidden = kwargs["hidden_states"][0, len(prompt) :]
            captured.append(torch.stack([_heads(attention, name, hidden) for name in "kv"]))

        with ExitStack() as second_pass:
            for layer in bridge.sharer_layers:
                attention = model.get_decoder().layers[layer].self_attn
                second_pass.enter_context(
                    attention.register_forward_pre_hook(capture, with_kwargs=True)
                )
            self._forward(model, prompt + draft, DynamicCache(), None)
        for layer, memory in zip(
            bridge.receiver_layers, bridge(torch.stack(captured)), strict=True
        ):
            attention = self.receiver.get_decoder().layers[layer].self_attn
            read = partial(_read, _normed(attention, "k", memory[0]), memory[1])
            hooks.enter_context(attention.register_forward_hook(read, with_kwargs=True))
        return draft


def _padded(tokens: Tokens) -> tuple[list[int], list[int] | None]:
    """Ids with a pad in each gap of the positions, and their mask if there is any."""
    real = dict(zip(tokens.positions, tokens.ids, strict=True))
    span = range(tokens.positions[-1] + 1)
    mask = [int(position in real) for position in span]
    return [real.get(position, 0) for position in span], None if all(mask) else mask


def _entries(cache: Any, layer: int, half: int, span: slice) -> Tensor:
    """A view [tokens, heads, head_dim] of cached keys (half 0) or values."""
    stored = cache.layers[layer]
    return (stored.values if half else stored.keys)[0, :, span].transpose(0, 1)


def _normed(attention: Any, name: str, x: Tensor) -> Tensor:
    return getattr(attention, f"{name}_norm", lambda x: x)(x)


def _heads(attention: Any, name: str, hidden: Tensor) -> Tensor:
    """Queries, keys or values before RoPE: [tokens, heads, head_dim]."""
    projected = getattr(attention, f"{name}_proj")(hidden)
    return _normed(attention, name, projected.unflatten(-1, (-1, attention.head_dim)))


def _read(
    keys: Tensor, values: Tensor, attention: Any, args: Any, kwargs: dict[str, Any], output: Any
) -> tuple[Tensor, None]:
    queries = _heads(attention, "q", kwargs["hidden_states"][0])
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    read = F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)
    return output[0] + F.linear(read, attention.o_proj.weight), None
