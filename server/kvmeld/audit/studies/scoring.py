"""One question under several variants of its KV."""

from collections.abc import Sequence

from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder

_AT_ONCE = 16


def right_answers(
    decoder: Decoder, variants: Sequence[dense.Item], letters: list[int], correct: int
) -> list[bool]:
    parts = (variants[i : i + _AT_ONCE] for i in range(0, len(variants), _AT_ONCE))
    chosen = (dense.forward(decoder, part).logits[:, letters].argmax(-1) for part in parts)
    return [choice == correct for choices in chosen for choice in choices.tolist()]
