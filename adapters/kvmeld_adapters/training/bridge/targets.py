"""What the receiver is taught to write, in its own tokens, and how it reads the message."""

from typing import NamedTuple

from kvmeld_adapters.models import LanguageModel, can_share_ids


class Setup(NamedTuple):
    prefix_tokens: int = 0
    paced: bool = True
    paced_only: bool = False  # the attending layers learn nothing from it
    cut: int | None = None  # the message is cut off after this many tokens
    guarded_from: int | None = None  # from this target token on, predict as with no message


class Targets:
    def __init__(self, sharer: LanguageModel, receiver: LanguageModel) -> None:
        self._sharer, self._receiver = sharer.tokenizer, receiver.tokenizer
        self._draft_ends, self._answer_end = sharer.end_ids, receiver.tokenizer.turn_end_id
        self._same_ids = can_share_ids(sharer, receiver)

    def ended(self, message: list[int]) -> bool:
        return bool(message) and message[-1] in self._draft_ends

    def of_text(self, text: str, ends: bool) -> list[int]:
        return self._receiver.encode(text).ids + [self._answer_end] * ends

    def of_draft(self, draft: list[int]) -> list[int]:
        """Only a draft that ended teaches the receiver to end."""
        ended = self.ended(draft)
        if self._same_ids:  # a model may spell a text as its tokenizer would not
            return draft[: len(draft) - ended] + self.of_text("", ended)
        return self.of_text(self._sharer.decode(draft), ended)
