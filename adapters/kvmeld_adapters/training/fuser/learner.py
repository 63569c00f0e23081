"""A fuser's side of the training loop."""

from collections.abc import Sequence
from itertools import groupby, product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from kvmeld_adapters.c2c.alignment import Aligner, Plan, plan_prompt
from kvmeld_adapters.c2c.forward import fuse_prompts, leading
from kvmeld_adapters.c2c.fuser import Fuser, gumbel_gates
from kvmeld_adapters.c2c.latent import LatentSpace
from kvmeld_adapters.data.wording import Posed
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.deck import Deck
from kvmeld_adapters.training.estimate import announce, fuser_bytes
from kvmeld_adapters.training.fuser.modules import new_module, pair_fuser
from kvmeld_adapters.training.learner import Example, Pool, target_losses, with_donors
from kvmeld_adapters.training.recipe import Recipe, Stage
from kvmeld_adapters.training.setting import Setting
from kvmeld_kernels import dense

Indices = tuple[int, int]  # of a sharer and a receiver


class _Setup(NamedTuple):
    pair: Indices
    plan: Plan


class FuserLearner:
    """Implements `Learner`. With several pairs, the rows are dealt to them in turn."""

    def __init__(
        self,
        recipe: Recipe,
        deck: Deck,
        sharers: list[LanguageModel],
        receivers: list[LanguageModel],
        setting: Setting,
    ) -> None:
        self._recipe, self._setting = recipe, setting
        self._sharers, self._receivers = sharers, receivers
        self._adapter = new_module(recipe, sharers, receivers).to(setting.device)
        self.module: nn.Module = self._adapter
        pairs = list(product(range(len(sharers)), range(len(receivers))))
        self._fusers = {pair: pair_fuser(self._adapter, *pair) for pair in pairs}
        self._aligners = {
            (s, r): Aligner(receivers[r].tokenizer, sharers[s].tokenizer, fuser.config.alignment)
            for (s, r), fuser in self._fusers.items()
            if fuser.config.alignment != "none"
        }
        self.pools = {}
        for name, hand in deck.deal(self._objection).items():
            parts: list[list[Example]] = [[], []]
            for (turn, pair), (part, rows) in product(
                enumerate(pairs), zip(parts, hand, strict=True)
            ):
                built = [
                    self._build(recipe.stages[name], p, pair) for p in rows[turn :: len(pairs)]
                ]
                part += with_donors(built, recipe.seed)
            if not parts[0]:
                raise InputError(f"no row of the stage {name} has a prompt to fuse")
            self.pools[name] = Pool(*parts)
        announce(setting, fuser_bytes(recipe, self._adapter, sharers, receivers, setting.dtype), 0)
        models = dict.fromkeys([*sharers, *receivers])
        self._decoders = {m: m.load_hooked(setting.device, setting.dtype) for m in models}
        self._temperature: float | None = None
        self._seed = 0

    def start(self) -> None:
        """The module was made with its first weights."""

    def relax(self, progress: float | None, seed: int) -> None:
        first, last = self._recipe.fuser.temperatures
        self._temperature = None if progress is None else first + (last - first) * progress
        self._seed = seed

    def losses(self, batch: Sequence[Example]) -> Tensor:
        return self._by_pair(batch, fused=True)

    @torch.no_grad()
    def losses_alone(self, batch: Sequence[Example]) -> Tensor:
        return self._by_pair(batch, fused=False)

    def adapter(self) -> Fuser | LatentSpace:
        return self._adapter

    def _objection(self, stage: Stage, posed: Posed) -> str | None:
        limit = stage.max_prompt_tokens or self._recipe.max_prompt_tokens
        models = (*self._sharers, *self._receivers)
        if not all(model.tokenizer.fits(posed.messages, limit) for model in models):
            return f"a prompt over {limit} tokens"
        return None if any(not r.after_lead for r in posed.replies) else "no reply in their wording"

    def _build(self, stage: Stage, posed: Posed, pair: Indices) -> list[Example]:
        sharer, receiver = self._sharers[pair[0]], self._receivers[pair[1]]
        tokenizer, examples = receiver.tokenizer, []
        for reply in posed.replies:
            if reply.after_lead:
                continue
            aligner = self._aligners.get(pair)
            plan = plan_prompt(sharer, receiver, aligner, posed.messages, reply.prefix)
            target = tokenizer.encode(reply.text).ids + [tokenizer.turn_end_id] * reply.ends
            if plan.fused and target:
                setup = _Setup(pair, plan)
                examples.append(Example(plan.receiver.ids, target[: stage.max_tokens], setup, plan))
        return examples

    def _by_pair(self, batch: Sequence[Example], fused: bool) -> Tensor:
        order = sorted(range(len(batch)), key=lambda i: batch[i].setup.pair)
        losses = []
        for pair, group in groupby((batch[i] for i in order), lambda e: e.setup.pair):
            part = list(group)
            items = [dense.Item(e.ids, len(e.target)) for e in part]
            if fused:
                items = [
                    item._replace(positions=_positions(e), resume=kv)
                    for item, e, kv in zip(items, part, self._fuse(pair, part), strict=True)
                ]
            losses.append(target_losses(self._decoders[self._receivers[pair[1]]], part, items))
        return torch.cat(losses)[torch.tensor(order).argsort()]

    def _fuse(self, pair: Indices, batch: list[Example]) -> list[Tensor]:
        sharer, receiver = self._sharers[pair[0]], self._receivers[pair[1]]
        fuser, (device, dtype) = self._fusers[pair], (self._setting.device, self._setting.dtype)
        plans, sources = [e.setup.plan for e in batch], [e.message for e in batch]
        items = [leading(source.sharer, source.sharer_end) for source in sources]
        captured = dense.capture(self._decoders[sharer], items, fuser.sharer_layers)
        sent = list(map(Plan.sections_of, plans, captured, sources))
        tensors: dict[str, Tensor] = dict(fuser.named_parameters())
        if isinstance(self._adapter, LatentSpace):
            tensors = self._adapter.pair_tensors(*pair)
        gates = None
        if self._temperature and fuser.config.form == "gate":
            gates = gumbel_gates(tensors["gate_logit"], self._temperature, self._seed)

        def add(sent: Tensor, own: Tensor) -> Tensor:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                return functional_call(fuser, tensors, (sent, own, gates))

        return fuse_prompts(self._decoders[receiver], plans, sent, add)


def _positions(example: Example) -> list[int]:
    given = example.setup.plan.receiver.positions
    return [*given, *range(given[-1] + 1, given[-1] + len(example.target))]
