"""What the frozen receiver computes with no message. It is computed once, and kept on disk."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import torch
from torch import Tensor

from kvmeld_adapters.cache import Entry
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.learner import Example
from kvmeld_adapters.training.setting import Setting
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder


class States(NamedTuple):
    hidden: Tensor  # [tokens, width], as it enters the lowest bridged layer
    kv: Tensor  # of the prompt, from that layer up; it has no tokens if they all read the message
    final: Tensor  # [target tokens, width], out of the last layer


class ReceiverStates:
    def __init__(
        self,
        receiver: LanguageModel,
        decoder: Decoder,
        lowest: int,
        keeps_kv: bool,
        setting: Setting,
    ) -> None:
        self._decoder, self._lowest, self._keeps_kv = decoder, lowest, keeps_kv
        self._setting, self._key = setting, (receiver.fingerprint, str(setting.dtype), keeps_kv)
        prompts = [receiver.tokenizer.render([{"role": "user", "content": c}]).ids for c in "a1"]
        # The template's opening, such as its default system message, begins most prompts.
        self._opening = prompts[0][: max(sum(takewhile(bool, map(eq, *prompts))), 1)]
        ((self._opening_hidden, self._opening_kv, _),) = self._run([dense.Item(self._opening)])

    def get(self, batch: Sequence[Example]) -> list[States]:
        keys = [self._cache_key(example) for example in batch]
        entries = self._setting.cache.fetch(keys, lambda at: self._compute([batch[i] for i in at]))
        found = []
        for example, entry in zip(batch, entries, strict=True):
            hidden, kv, final = (entry[name].to(self._setting.device) for name in States._fields)
            if self._shares_opening(example):
                hidden = torch.cat([self._opening_hidden, hidden])
                if self._keeps_kv:
                    kv = torch.cat([self._opening_kv[self._lowest :], kv], dim=2)
            found.append(States(hidden, kv, final))
        return found

    def missing(self, examples: Sequence[Example]) -> list[Example]:
        """One example for each entry that is not on disk."""
        distinct = {self._cache_key(example): example for example in examples}
        return [example for key, example in distinct.items() if key not in self._setting.cache]

    def logits(self, finals: Sequence[Tensor]) -> Tensor:
        """Apply the output head to final states."""
        final = torch.cat(list(finals))
        item = dense.Item([0] * len(final), len(final), hidden=final)
        return dense.forward(self._decoder, [item], range(0)).logits

    def _cache_key(self, example: Example) -> object:
        return self._key, tuple(example.ids), len(example.prompt), self._lowest

    def _shares_opening(self, example: Example) -> bool:
        return example.prompt[:-1][: len(self._opening)] == self._opening

    def _compute(self, batch: Sequence[Example]) -> list[Entry]:
        items = [
            dense.Item(e.ids, resume=self._opening_kv if self._shares_opening(e) else None)
            for e in batch
        ]
        entries = []
        for example, item, (hidden, kv, final) in zip(batch, items, self._run(items), strict=True):
            kept = len(example.prompt) - item.start if self._keeps_kv else 0
            states = States(hidden, kv[self._lowest :, :, :kept], final[-len(example.target) :])
            entries.append(states._asdict())
        return entries

    @torch.no_grad()
    def _run(self, items: list[dense.Item]) -> list[States]:
        """States with every layer's KV, for every token that is not resumed."""
        kvs: list[Tensor] = []

        def observe(layer: int, q: Tensor, k: Tensor, v: Tensor, rope: object) -> None:
            kvs.append(torch.stack([k, v]))

        lower = dense.forward(self._decoder, items, range(self._lowest), observe).hidden
        entering = [item._replace(hidden=h) for item, h in zip(items, lower, strict=True)]
        upper = range(self._lowest, self._decoder.shape.layers)
        finals = dense.forward(self._decoder, entering, upper, observe).hidden
        by_item = torch.stack(kvs).split([len(hidden) for hidden in lower], dim=2)
        return [States(*states) for states in zip(lower, by_item, finals, strict=True)]
