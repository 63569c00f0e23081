"""Tokens to text as they arrive: whole characters only, and never part of a stop string."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

from tokenizers.decoders import DecodeStream

from kvmeld_adapters.chat import ChatTokenizer

_INCOMPLETE = "\ufffd"


class TextStream:
    def __init__(
        self,
        tokenizer: ChatTokenizer,
        stops: Sequence[str],
        previous: int | None,
        keep_special: bool = False,
    ) -> None:
        """`previous`, the prompt's last token, lets the first word keep its leading space."""
        self._tokenizer, self._stops = tokenizer, sorted(stops)
        self._decode = partial(tokenizer.decode, keep_special=keep_special)
        self._restart = partial(DecodeStream, skip_special_tokens=not keep_special)
        lead = [] if previous is None else [previous]
        context = self._decode(lead)
        self._ids = [] if _INCOMPLETE in context else lead
        self._decoded = len(context) if self._ids else 0
        self._stream = self._restart(self._ids)
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._ids.append(token)
        try:
            text = self._stream.step(self._tokenizer.backend, token) or ""
        except Exception:  # tokenizers' only error type; invalid bytes changed text already sent
            self._stream = self._restart([token])
            text = self._decode([token])
            self._decoded = len(self._decode(self._ids)) - len(text)
        self._decoded += len(text)
        return self._release(text)

    def finish(self) -> str:
        """The text still held back. A character that was cut short is dropped."""
        if self.stopped:
            return ""
        rest = self._decode(self._ids).rstrip(_INCOMPLETE)[self._decoded :]
        return self._release(rest) + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if matches := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        cut = next((i for i in range(len(text)) if self._begins_a_stop(text[i:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
