"""A side memory, and which of its entries each token reads."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Pace(NamedTuple):
    """At `layers`, token `start + i` reads entry `i` alone, and any other token reads nothing.

    At the other layers, each token from `first_reader` on reads every entry.
    """

    layers: Sequence[int] = ()
    start: int | None = None  # None: no token reads anything there
    first_reader: int = 0

    def spans(self, layer: int, tokens: range, entries: int) -> tuple[list[int], list[int]]:
        """For each token, the first entry that it reads at `layer`, and the one past its last."""
        if layer not in self.layers:
            return [0] * len(tokens), [entries if i >= self.first_reader else 0 for i in tokens]
        start = tokens.stop if self.start is None else self.start
        edges = [min(max(i - start, 0), entries) for i in range(tokens.start, tokens.stop + 1)]
        return edges[:-1], edges[1:]


class SideMemory(NamedTuple):
    """KV [len(layers), 2, entries, kv_heads, head_dim], before the reading model's k-norm."""

    layers: list[int]
    kv: Tensor
    pace: Pace = Pace()

    def spread(self, layers: list[int]) -> Tensor:
        """Its KV for all of a model's side layers. At other bridges' layers, zeros add nothing."""
        kv = self.kv.new_zeros(len(layers), *self.kv.shape[1:])
        kv[[layers.index(layer) for layer in self.layers]] = self.kv
        return kv
