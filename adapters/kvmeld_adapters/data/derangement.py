"""Whose message each row gets when it must not get its own."""

import random


def derangement(count: int, seed: int) -> list[int]:
    """A seeded bijection of `range(count)`, which has no fixed point unless `count` is 1."""
    cycle = random.Random(seed).sample(range(count), count)
    donors = dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    return [donors[index] for index in range(count)]
