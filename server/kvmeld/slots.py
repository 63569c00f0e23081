"""The unit of admission, for the pool and its workers alike: a slot holds one running answer."""


def shared_slots(max_running: int) -> int:
    """How many slots requests with `n` above 1 may hold together. The rest stay free for others."""
    return max_running - max_running // 4


def slots_for(n: int, max_running: int) -> int:
    """How many slots a request for `n` answers takes. With fewer than `n`, they take turns."""
    return min(n, shared_slots(max_running))
