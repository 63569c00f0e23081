"""Each method as its paper runs it: transformers, uncompiled, one request at a time.

This is the benchmarks' baseline and the tests' oracle. It shares the adapters and the token plan
with the server, and nothing of the hook or the engines: it pads and masks where they leave gaps,
and runs the sharer a second time where they capture.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, LlamaForCausalLM, RepetitionPenaltyLogitsProcessor

from kvmeld.methods.drafts import no_message
from kvmeld.methods.pair import Pair
from kvmeld.methods.t2t import with_draft
from kvmeld.methods.turn import Control
from kvmeld.request import ChatRequest
from kvmeld_adapters.c2c.alignment import Plan, Tokens, plan_prompt
from kvmeld_adapters.chat import Messages
from kvmeld_adapters.messages import Ask, Message

# Newer versions of transformers renamed the argument.
_CACHE = "cache" if "cache" in signature(LlamaForCausalLM.forward).parameters else "past_key_values"


class Answer(NamedTuple):
    tokens: list[int]  # greedy
    first: Tensor  # log-probabilities for the first token
    moments: list[float]  # of each token, by `time.perf_counter`
    draft: list[int]
    logprobs: list[float]  # of `tokens`, if the control asked


class Plain:
    def __init__(self, pair: Pair, device: torch.device, dtype: torch.dtype) -> None:
        self.pair, self.device = pair, device
        self.receiver = pair.receiver.load(device, dtype)
        self.sharers = [sharer.load(device, dtype) for sharer in pair.sharers]
        self.units = [  # the authors run one small network at a time
            [link.adapter.select([index]) for index in range(len(link.adapter.units))]
            for link in pair.fusers
        ]

    @torch.inference_mode()
    def answer(self, request: ChatRequest, control: Control | None = None) -> Answer:
        pair, control = self.pair, control or Control()
        method, messages = request.method or pair.methods[0], request.conversation
        model, weights = pair.receiver, self.receiver
        if method == "sharer_only":
            model, weights = pair.sharer, self.sharers[0]
        sent = no_message()
        if method in ("draft_kv", "t2t", "t_c2c"):
            sent = control.draft or self._send(request, method == "draft_kv")
        if method in ("t2t", "t_c2c"):
            messages = with_draft(messages, pair.sharer.tokenizer.decode(sent.ids))
        told = pair.sharer_conversation(request) if method == "sharer_only" else messages
        ids, cache, mask = model.tokenizer.render(told, request.prefix).ids, None, None
        if method in ("c2c", "t_c2c"):
            ids, cache, mask = self._fuse(messages, request.prefix, control.donors)
        with ExitStack() as hooks:
            if method == "draft_kv" and sent.kv.shape[2]:
                self._attach(sent, ids, request.prefix, hooks)
            stops = () if request.ignore_eos else tuple(model.end_ids)
            answer = self._generate(
                weights,
                ids,
                request.max_tokens or 1,
                cache,
                mask,
                stops=stops,
                scored=control.scored,
            )
        return answer._replace(draft=sent.ids)

    @torch.inference_mode()
    def message(self, ask: Ask, layers: list[int]) -> Message:
        """Draft, then encode the draft in a second pass."""
        sharer, model, prompt = self.pair.sharer, self.sharers[0], list(ask.prompt)
        draft = self._draft(prompt, ask.max_tokens) if ask.forced is None else list(ask.forced)
        if not (draft and layers):
            return Message(draft, torch.empty(len(layers), 2, 0, *sharer.shape[1:]))
        captured = []

        def capture(attention: Any, args: Any, kwargs: dict[str, Any]) -> None:
            hidden = kwargs["hidden_states"][0, len(prompt) :]
            captured.append(torch.stack([_heads(attention, name, hidden) for name in "kv"]))

        with ExitStack() as hooks:
            for layer in layers:
                attention = model.get_decoder().layers[layer].self_attn
                hooks.enter_context(attention.register_forward_pre_hook(capture, with_kwargs=True))
            self._forward(model, prompt + draft, DynamicCache(), None)
        return Message(draft, torch.stack(captured))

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
        scored: bool = False,
    ) -> Answer:
        cache = DynamicCache() if cache is None else cache
        logits = self._forward(model, ids, cache, mask)
        answer = Answer([], logits.float().log_softmax(-1), [], [], [])
        while True:
            answer.tokens.append(token := int(adjust(answer.tokens, logits).argmax()))
            answer.moments.append(time.perf_counter())
            if scored:
                answer.logprobs.append(float(logits.float().log_softmax(-1)[token]))
            if len(answer.tokens) == count or token in stops:
                return answer
            logits = self._forward(model, [token], cache, mask)

    def _fuse(
        self, messages: Messages, prefix: str, donors: Sequence[Messages]
    ) -> tuple[list[int], Any, list[int] | None]:
        """The ids left to read, the fused cache, and the mask."""
        pair = self.pair
        plan, *others = (
            plan_prompt(pair.sharer, pair.receiver, pair.aligner, each, prefix)
            for each in (messages, *donors)
        )
        (ids, mask), cache = _padded(plan.receiver), DynamicCache()
        shared = [
            [self._share(s, plan, source) for source in others or [plan]] for s in self.sharers
        ]
        for index, section in enumerate(plan.fused):
            start = plan.receiver.positions[section.start]
            span = slice(start, start + section.end - section.start)
            self._forward(self.receiver, ids[cache.get_seq_length() : span.stop], cache, mask)
            unfused = [
                [_entries(cache, i, h, span).clone() for h in (0, 1)] for i in range(len(cache))
            ]
            for units, sources in zip(self.units, shared, strict=True):
                for unit in units:
                    ((layer, half),) = unit.units
                    own = _entries(cache, layer, half, span)
                    seen = unfused[layer][half] if pair.parallel else own
                    sent = (kv[index][unit.config.layer_map[layer], half] for kv in sources)
                    own += torch.cat([unit.additions(s[None], seen[None]) for s in sent]).mean(0)
        return ids[cache.get_seq_length() :], cache, mask

    def _share(self, sharer: Any, plan: Plan, source: Plan) -> list[Tensor]:
        (ids, mask), cache = _padded(source.sharer), DynamicCache()
        self._forward(sharer, ids, cache, mask)
        real = source.sharer.positions
        kv = [torch.stack([_entries(cache, i, h, real) for h in (0, 1)]) for i in range(len(cache))]
        return plan.sections_of(torch.stack(kv), source)

    def _send(self, request: ChatRequest, as_kv: bool) -> Message:
        pair, bridge = self.pair, self.pair.bridge.adapter if self.pair.bridge and as_kv else None
        prompt = tuple(pair.sharer.tokenizer.render(pair.sharer_conversation(request)).ids)
        if bridge and bridge.config.source == "prompt":
            return self.message(Ask((), prompt), bridge.sharer_layers)._replace(ids=[])
        ask = Ask(prompt, None, request.max_draft_tokens or pair.max_draft_tokens)
        return self.message(ask, bridge.sharer_layers if bridge else [])

    def _draft(self, prompt: list[int], cap: int) -> list[int]:
        sharer = self.pair.sharer
        penalize = RepetitionPenaltyLogitsProcessor(
            float(sharer.generation.repetition_penalty or 1)
        )

        def adjust(tokens: list[int], logits: Tensor) -> Tensor:
            seen = torch.tensor([prompt + tokens], device=self.device)
            return penalize(seen, logits[None].float())

        eos, pad = sharer.tokenizer.hf.eos_token_id, sharer.tokenizer.hf.pad_token_id
        stops = (*sharer.end_ids, pad)
        draft = self._generate(self.sharers[0], prompt, cap, adjust=adjust, stops=stops).tokens
        return draft[:-1] if draft[-1] == pad != eos else draft

    def _attach(self, sent: Message, ids: list[int], prefix: str, hooks: ExitStack) -> None:
        """Make the receiver read the message."""
        assert self.pair.bridge
        bridge, begun = self.pair.bridge.adapter, self.pair.receiver.tokenizer.encode(prefix).ids
        side = bridge.side_memory(bridge(sent.kv.to(self.device)), sent.ids, ids, len(begun))
        for layer, (keys, values) in zip(side.layers, side.kv, strict=True):
            attention = self.receiver.get_decoder().layers[layer].self_attn
            if layer not in side.pace.layers:
                readers = chain(repeat(False, side.pace.first_reader), repeat(True))
                read = partial(_read, _normed(attention, "k", keys), values, readers)
            elif side.pace.start is not None:
                blank = torch.zeros_like(values[0])
                read = partial(_read_paced, chain([blank] * side.pace.start, values, repeat(blank)))
            else:
                continue
            hooks.enter_context(attention.register_forward_hook(read, with_kwargs=True))


def _padded(tokens: Tokens) -> tuple[list[int], list[int] | None]:
    """Ids with a pad in each gap of the positions, and their mask if there is any."""
    real = dict(zip(tokens.positions, tokens.ids, strict=True))
    span = range(tokens.positions[-1] + 1)
    mask = [int(position in real) for position in span]
    return [real.get(position, 0) for position in span], None if all(mask) else mask


def _entries(cache: Any, layer: int, half: int, span: slice | list[int]) -> Tensor:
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
    keys: Tensor,
    values: Tensor,
    readers: Iterator[bool],
    attention: Any,
    args: Any,
    kwargs: dict[str, Any],
    output: Any,
) -> tuple[Tensor, None]:
    """`readers` says, for each token in turn, whether it reads the message."""
    queries = _heads(attention, "q", kwargs["hidden_states"][0])
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    read = F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)
    read = read * read.new_tensor(list(islice(readers, len(queries))))[:, None]
    return output[0] + F.linear(read, attention.o_proj.weight), None


def _read_paced(
    values: Iterator[Tensor], attention: Any, args: Any, kwargs: dict[str, Any], output: Any
) -> tuple[Tensor, None]:
    """`values` has one entry for each token that the receiver will read."""
    read = torch.stack(list(islice(values, output[0].shape[1])))
    read = read.repeat_interleave(attention.num_key_value_groups, dim=1).flatten(1)
    return output[0] + F.linear(read, attention.o_proj.weight), None
