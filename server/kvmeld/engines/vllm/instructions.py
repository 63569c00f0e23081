"""What the plugin is told about a job. It travels as `kv_transfer_params`, and holds no tensor."""

from typing import Any, NamedTuple, Self

from kvmeld_kernels.side import Pace

PAGE_SIZE = 16


class Region(NamedTuple):
    """Where tokens `start` to `end` of `layers` lie in a model's shared arena.

    An arena is laid out like one layer's paged cache. From `page` on, each run of `PAGE_SIZE`
    tokens takes one page for each layer, so `arena[i:]` serves as the cache of the i-th layer.
    """

    page: int
    layers: list[int]
    start: int
    end: int

    @property
    def pages(self) -> range:
        """The first layer's pages. Its `stop` is the first page past the region."""
        count = -((self.start - self.end) // PAGE_SIZE)
        return range(self.page, self.page + count * len(self.layers), len(self.layers))

    def slots(self, tokens: range) -> list[int]:
        offsets = (divmod(token - self.start, PAGE_SIZE) for token in tokens)
        return [(self.page + run * len(self.layers)) * PAGE_SIZE + rest for run, rest in offsets]


class Instructions(NamedTuple):
    """vLLM puts token `i` at position `i`, and RoPE sees only differences between positions.

    So a job with gaps is moved back by the sum of its gaps. From the last gap on, tokens are then
    where vLLM puts them; each earlier one is `lags[i]` positions further back.
    """

    resume: Region | None
    side: Region | None
    capture: Region | None
    lags: list[int]
    stop_ids: list[int]  # one of these ends a capturing job a step later, once it has KV
    pace: Pace

    @property
    def matter(self) -> bool:
        """Whether the plugin has anything to do."""
        return bool(self.resume or self.side or self.capture or self.lags)

    @classmethod
    def from_params(cls, params: dict[str, Any]) -> Self:
        resume, side, capture, lags, stop_ids, pace = params["kvmeld"]
        resume, side, capture = (each and Region(*each) for each in (resume, side, capture))
        return cls(resume, side, capture, lags, stop_ids, Pace(*pace))

    def to_params(self) -> dict[str, Any]:
        return {"kvmeld": self}


class Load(NamedTuple):
    """Resumed KV to write before a step: from the arena's `sources` to vLLM's `slots`."""

    sources: list[int]
    slots: list[int]


class Row(NamedTuple):
    """One job's part in one step."""

    start: int  # the index of its first token in this step
    slots: list[int]  # where vLLM caches each of them: the key by which the hook finds them
    side: Region | None
    pace: Pace
    capture: Region | None
    lags: list[int]  # of its leading tokens in this step
    load: Load | None
    is_first: bool  # the job's first step ever, not counting those after a preemption
