"""Makes parts of a message unguessable, so that the receiver must read them."""

import random
import re
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from string import ascii_uppercase, digits

from kvmeld_adapters.chat import ChatTokenizer
from kvmeld_adapters.training.recipe import Stage

_WORD = re.compile(r"\w+")
_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"
)
_FROM_VOCABULARY = 0.3  # the share of new words that are any token at all


class Scrambler:
    """New words come from `texts`, with rare ones favoured, or from the whole vocabulary."""

    def __init__(self, texts: Iterable[str], tokenizer: ChatTokenizer, seed: int) -> None:
        counts = Counter(word for text in texts for word in _WORD.findall(text))
        self._words, self._weights = list(counts), list(accumulate(n**0.5 for n in counts.values()))
        self._tokenizer, self._rng = tokenizer, random.Random(seed)

    def __call__(self, text: str, stage: Stage) -> str:
        rng = self._rng
        share = rng.uniform(0, 2 * stage.scramble)  # some messages stay nearly natural
        text = _WORD.sub(lambda word: self._word(stage) if rng.random() < share else word[0], text)
        if stage.key:
            text += f"\nTransmission key: {''.join(rng.choices(ascii_uppercase + digits, k=8))}"
        return text

    def _word(self, stage: Stage) -> str:
        rng = self._rng
        if rng.random() < stage.numbers:
            number = str(int(10 ** rng.uniform(0, 6)))
            return rng.choice(_NUMBER_WORDS.split()) if rng.random() < 0.3 else number
        token = self._tokenizer.decode([rng.randrange(self._tokenizer.hf.vocab_size)]).strip()
        if not self._words or (rng.random() < _FROM_VOCABULARY and "\ufffd" not in token):
            return token
        return rng.choices(self._words, cum_weights=self._weights)[0]
