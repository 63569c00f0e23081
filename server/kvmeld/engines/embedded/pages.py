"""Who holds each KV page, and which full pages can serve a later prompt with the same prefix."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

SCRATCH_PAGE = 0  # never handed out: padding rows write here


class Pages:
    """A page is blank, held by one or more sequences, or idle: unheld, with KV worth keeping."""

    def __init__(self, count: int, most_idle: int | None = None) -> None:
        self.total, self._most_idle = count - 1, count if most_idle is None else most_idle
        self._blank = list(range(count - 1, SCRATCH_PAGE, -1))
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the first is evicted first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, tuple[bytes, bytes]] = {}  # its own, and the previous page's
        self._after: dict[bytes, tuple[int, Sequence[int]]] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if not self._blank:
            self._evict()
        page = self._blank.pop()
        self._holders[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix outlives what follows it
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)
        while len(self._idle) > self._most_idle:
            self._evict()

    def publish(self, key: bytes, page: int, previous: bytes, tokens: Sequence[int]) -> None:
        if self._by_key.setdefault(key, page) == page:
            self._keys[page], self._after[previous] = (key, previous), (page, tokens)

    def after(self, key: bytes) -> tuple[int, Sequence[int]]:
        """The latest page to have continued a prefix, and its tokens, if it is still there."""
        return self._after.get(key, (SCRATCH_PAGE, ()))

    def share(self, key: bytes) -> int | None:
        """Hold the page that was published under `key`, if it is still there."""
        if (page := self._by_key.get(key)) is not None:
            self._idle.pop(page, None)
            self._holders[page] += 1
        return page

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        key, previous = self._keys.pop(page)
        del self._by_key[key]
        if self.after(previous)[0] == page:
            del self._after[previous]
        self._blank.append(page)
