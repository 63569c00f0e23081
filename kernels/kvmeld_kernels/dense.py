"""The differentiable forward pass: whole sequences, with what an engine's job can bring along."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvmeld_kernels.attention import attention
from kvmeld_kernels.hook import Decoder, call_layer
from kvmeld_kernels.rope import Rope, unrotate
from kvmeld_kernels.side import SideMemory

Observer = Callable[[int, Tensor, Tensor, Tensor, Rope], Tensor | None]
"""Is shown each layer's (index, q, k, v, rope), after RoPE: [tokens, heads, head_dim].

What it returns is added to attention's output.
"""

_NOWHERE = 2**40  # the position of padding, which no query reaches


class Item(NamedTuple):
    """One sequence. In a batch, all items or none have `side`, and likewise `hidden`."""

    ids: Sequence[int]
    keep: int = 0  # how many of its last tokens get logits
    positions: Sequence[int] | None = None  # for `ids`; None: 0, 1, 2, ...
    resume: Tensor | None = None  # KV for some leading `ids`, at the top layers or at all
    side: SideMemory | None = None
    hidden: Tensor | None = None  # [tokens, width], the input of the first layer that runs

    @property
    def start(self) -> int:
        return 0 if self.resume is None else self.resume.shape[2]

    @property
    def length(self) -> int:
        """How many of its tokens are computed."""
        return len(self.ids) - self.start


class Result(NamedTuple):
    logits: Tensor  # [kept tokens, vocabulary]
    hidden: list[Tensor]  # each item's, out of the last layer that ran


def forward(
    decoder: Decoder,
    items: Sequence[Item],
    layers: range | None = None,
    observe: Observer | None = None,
) -> Result:
    layers = range(len(decoder.layers)) if layers is None else layers
    batches = [Batch(decoder, run) for run in _runs(items)]
    batch, lengths = batches[0], [length for each in batches for length in each.lengths]
    sizes = [sum(each.lengths) for each in batches]
    given = [item.hidden for item in items if item.hidden is not None]
    last: Tensor | None = torch.cat(given).to(decoder.device)[None] if given else None

    def run_layer(index: int, hidden: Tensor, rope: Rope) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
            parts = zip(batches, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
            out = torch.cat([b.attend(index, q, k, v, options["scaling"]) for b, q, k, v in parts])
            if observe and (added := observe(index, q, k, v, rope)) is not None:
                out = out + added
            if index not in batch.side_layers:
                return out
            queries = zip(batches, unrotate(q, rope).split(sizes), strict=True)
            return out + torch.cat([b.read_side(index, own) for b, own in queries])

        nonlocal last
        last = hidden if last is None else last
        if index in layers:
            last = call_layer(decoder.layers[index], last, rope, attend)
        return last

    ends = zip(items, accumulate(lengths), strict=True)
    keep = batch.tensor([i for item, end in ends for i in range(end - item.keep, end)])
    ids = batch.tensor([token for item in items for token in item.ids[item.start :]])
    logits = decoder.forward(ids, torch.cat([b.positions for b in batches]), keep, run_layer)
    assert last is not None
    return Result(logits, list(last[0].split(lengths)))


def _runs(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Consecutive items that attend together. One that is far longer would waste their padding."""
    first = 0
    for index, item in enumerate(items):
        if item.length > 3 * items[first].length + 8:
            yield items[first:index]
            first = index
    yield items[first:]


def capture(
    decoder: Decoder, items: Sequence[Item], layers: list[int], rope: bool = True
) -> list[Tensor]:
    """Each item's KV past its `resume`: [len(layers), 2, tokens, heads, head_dim]."""
    found = []

    def observe(layer: int, q: Tensor, k: Tensor, v: Tensor, turn: Rope) -> None:
        if layer in layers:
            found.append(torch.stack([k if rope else unrotate(k, turn), v]))

    forward(decoder, items, range(max(layers) + 1), observe)
    return list(torch.stack(found).split([item.length for item in items], dim=2))


class Batch:
    """Tokens are packed for the layers' own code, and padded only for attention."""

    def __init__(self, decoder: Decoder, items: Sequence[Item]) -> None:
        self.decoder, self.items = decoder, items
        self.lengths = [item.length for item in items]
        every = [self.tensor(item.positions or range(len(item.ids))) for item in items]
        own = [positions[item.start :] for item, positions in zip(items, every, strict=True)]
        self.positions = torch.cat(own)
        self._row = torch.repeat_interleave(self.tensor(self.lengths))
        self._column = torch.cat([self.tensor(range(length)) for length in self.lengths])
        keys = pad_sequence(own, True, _NOWHERE)
        self._past = None
        if resumed := [item.resume for item in items if item.resume is not None]:
            blank = resumed[0][:, :, :0]
            self._past = _pad_kv([blank if item.resume is None else item.resume for item in items])
            earlier = [p[: item.start] for item, p in zip(items, every, strict=True)]
            keys = torch.cat([pad_sequence(earlier, True, _NOWHERE), keys], dim=1)
        distance = (pad_sequence(own, True, _NOWHERE)[:, :, None] - keys[:, None])[:, None]
        self._mask = cache(lambda window: (distance >= 0) & (distance < (window or 2 * _NOWHERE)))
        self._sides = [item.side for item in items if item.side]
        self.side_layers = self._sides[0].layers if self._sides else []
        self._memory = _pad_kv([side.kv for side in self._sides]) if self._sides else []

    def tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.decoder.device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        k, v = self._padded(k), self._padded(v)
        if self._past:
            past = self._past[layer - self.decoder.shape.layers]
            k, v = (torch.cat(both, dim=1) for both in zip(past, (k, v), strict=True))
        return self._attention(q, k, v, self._mask(self.decoder.windows[layer]), scale)

    def read_side(self, layer: int, q: Tensor) -> Tensor:
        """`q` is without RoPE."""
        keys, values = self._memory[self.side_layers.index(layer)].to(q.dtype)
        spans = [
            side.pace.spans(layer, range(item.start, len(item.ids)), side.kv.shape[2])
            for item, side in zip(self.items, self._sides, strict=True)
        ]
        first, last = (self.tensor([i for span in spans for i in span[edge]]) for edge in (0, 1))
        reads = (first < last)[:, None, None]
        if layer in self._sides[0].pace.layers:  # attention to one entry is its value
            picked = values[self._row, first.clamp(max=values.shape[1] - 1)]
            return (picked * reads).repeat_interleave(q.shape[1] // picked.shape[1], dim=1)
        sizes = self.tensor([side.kv.shape[2] for side in self._sides])
        mask = self.tensor(range(keys.shape[1])) < sizes[:, None, None, None]
        keys = self.decoder.norm_keys(layer, keys)
        return self._attention(q, keys, values, mask, None) * reads

    def _padded(self, x: Tensor) -> Tensor:
        blank = x.new_zeros(len(self.lengths), max(self.lengths), *x.shape[1:])
        return blank.index_put_((self._row, self._column), x)

    def _attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None
    ) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (self._padded(q), k, v))
        return attention(q, k, v, mask, scale)[self._row, :, self._column]


def _pad_kv(kvs: list[Tensor]) -> list[Tensor]:
    """For each layer: [2, items, most tokens, heads, head_dim]."""
    padded = pad_sequence([kv.movedim(2, 0) for kv in kvs], batch_first=True)
    return list(padded.permute(2, 3, 0, 1, 4, 5).unbind())
