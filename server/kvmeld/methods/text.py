"""Tokens to text as they arrive: whole characters only, and never part of a stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from kvmeld_adapters.chat import ChatTokenizer

_INCOMPLETE = "\ufffd"


class TextStream:
    def __init__(self, tokenizer: ChatTokenizer, stops: Sequence[str], previous: int) -> None:
        """`previous`, the prompt's last token, lets the first word keep its leading space."""
        self._tokenizer, self._stops = tokenizer, stops
        context = tokenizer.decode([previous])
        self._ids = [] if _INCOMPLETE in context else [previous]
        self._decoded = len(context) if self._ids else 0
        self._stream = DecodeStream(self._ids, skip_special_tokens=True)
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._ids.append(token)
        try:
            text = self._stream.step(self._tokenizer.backend, token) or ""
        except Exception:  # tokenizers' only error type; invalid bytes changed text already sent
            self._stream = DecodeStream([token], skip_special_tokens=True)
            text = self._tokenizer.decode([token])
            self._decoded = len(self._tokenizer.decode(self._ids)) - len(text)
        self._decoded += len(text)
        return self._release(text)

    def finish(self) -> str:
        """The text still held back. A character that was cut short is dropped."""
        if self.stopped:
            return ""
        rest = self._tokenizer.decode(self._ids).rstrip(_INCOMPLETE)[self._decoded :]
        return self._release(rest) + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if matches := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        could_match = (
            i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)
        )
        cut = next(could_match, len(text))
        self._held = text[cut:]
        return text[:cut]
