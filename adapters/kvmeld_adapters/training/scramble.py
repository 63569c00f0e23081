"""Swaps words in a message for random ones, which the receiver can read but never guess."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate

from kvmeld_adapters.training.recipe import Stage

_WORD = re.compile(r"\w+")
_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"
)


def scrambler(stage: Stage, texts: Iterable[str], seed: int) -> Callable[[str], str]:
    """New words come from `texts`, with rare ones favoured. Numbers are spelled out, or digits."""
    if not stage.scramble:
        return str
    counts = Counter(word for text in texts for word in _WORD.findall(text))
    words, weights = list(counts), list(accumulate(count**0.5 for count in counts.values()))
    rng, spelled = random.Random(seed), _NUMBER_WORDS.split()

    def swap(word: re.Match[str]) -> str:
        if rng.random() >= stage.scramble:
            return word[0]
        if stage.numbers and rng.random() < stage.numbers:
            return rng.choice(spelled) if rng.random() < 0.6 else str(int(10 ** rng.uniform(0, 4)))
        return rng.choices(words, cum_weights=weights)[0]

    return partial(_WORD.sub, swap)
