"""Turning a conversation into token ids, so that what users type always stays text."""

import inspect
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import regex
from tokenizers import AddedToken, Tokenizer

from kvmeld_adapters.errors import InputError

Messages = Sequence[Mapping[str, Any]]

MOST_CHARACTERS_A_TOKEN = 32  # longer text is refused without being tokenized
FIXED_DATE = datetime(2024, 7, 26)  # what Llama 3's templates print when they have no clock

# Longer text is searched and tokenized without the GIL, and its tokens are counted in such pieces.
_PIECE_CHARACTERS = 16_384
_DATE_CODES = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpRSTuUwWxXyYzZ", "-d", "-m", "-H", "-I")]


class Prompt(NamedTuple):
    ids: list[int]
    text: str  # for searching only: the template's control tokens are spelled by their aliases
    offsets: list[tuple[int, int]]  # of each token in `text`


def with_system(messages: Messages, system: str | None) -> Messages:
    """Add a system message, unless the conversation has its own."""
    if not system or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _secret() -> str:
    return "".join(chr(0xF0000 + secrets.randbelow(0xFFFE)) for _ in range(6))


def _with_date(template: str, date: datetime) -> str:
    """Shadow transformers' `strftime_now` with a macro, since a template takes no functions."""
    filters = "".join(f"|replace('{code}', '{date.strftime(code)}')" for code in _DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _replace(pattern: Any, replacement: Any, text: str) -> str:
    return pattern.sub(replacement, text, concurrent=len(text) > _PIECE_CHARACTERS)


class ChatTokenizer:
    """A tokenizer that knows its control tokens only under secret aliases.

    Control tokens that the chat template writes are renamed to their aliases. Those that come
    from a message keep their spelling, which this tokenizer reads as ordinary characters.

    A template that prints today's date prints `date`, so that training and audits can be repeated.
    A server sets `date` to None, which gives the real one.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path} has no chat template")
        self.hf = tokenizer
        self.date: datetime | None = FIXED_DATE
        self.takes_tools = "tools" in str(tokenizer.chat_template)
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self"}
        self._reserved |= {"messages", "conversations", "strftime_now", "raise_exception"}
        self._reserved |= {*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *tokenizer.special_tokens_map}
        self._mark = _secret()
        self._aliases: dict[str, str] = {}
        self._real_ids: dict[int | None, int] = {}
        self._encoder = Tokenizer(self.backend.model)
        self._encoder.normalizer = self.backend.normalizer
        self._encoder.pre_tokenizer = self.backend.pre_tokenizer
        added = self.backend.get_added_tokens_decoder()
        renamed = {index: self._rename(token) for index, token in added.items()}
        self._encoder.add_tokens(list(renamed.values()))
        for index, token in renamed.items():
            self._real_ids[self._encoder.token_to_id(token.content)] = index
        longest_first = sorted(self._aliases, key=len, reverse=True)
        spellings = "|".join(map(regex.escape, longest_first)) or "(?!)"
        self._control = regex.compile(spellings)
        self._control_start = regex.compile(f"(?={spellings})(.)", regex.DOTALL)
        self.turn_end_id = self._find_turn_end()

    def _find_turn_end(self) -> int:
        """The control token with which the chat template ends an answer, or else the EOS."""
        turns = [("user", "One"), ("assistant", "Two"), ("user", "End")]
        try:
            ids, text, offsets = self.render([{"role": r, "content": c} for r, c in turns])
        except InputError:  # the template takes no earlier turns
            return self.hf.eos_token_id
        end = text.rfind("Two") + len("Two")
        following = (i for i, (_, stop) in zip(ids, offsets, strict=True) if stop > end)
        closing = next((i for i in following if self.decode([i], True).strip()), None)
        is_control = closing in self.hf.added_tokens_decoder
        return closing if closing is not None and is_control else self.hf.eos_token_id

    def _rename(self, token: AddedToken) -> AddedToken:
        text = token.content
        foreign = self.backend.model.token_to_id(text) is None or text in self.hf.chat_template
        if len(text.strip()) < 2 or not (token.special or foreign):
            return token
        self._aliases[text] = text[0] + _secret()
        return AddedToken(
            self._aliases[text],
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )

    def _escape(self, value: Any) -> Any:
        """Break up every control token in the strings of a JSON value."""
        if isinstance(value, str):
            return _replace(self._control_start, lambda match: match[1] + self._mark, value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value

    def spells_control_token(self, text: str) -> bool:
        return bool(self._control.search(text, concurrent=len(text) > _PIECE_CHARACTERS))

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text has over twice `tokens`. It stops counting as soon as it knows."""
        count = 0
        if len(text) > max(2 * tokens, _PIECE_CHARACTERS):
            for start in range(0, len(text), _PIECE_CHARACTERS):
                piece = text[start : start + _PIECE_CHARACTERS]
                count += len(self._encoder.encode_batch_fast([piece], add_special_tokens=False)[0])
                if count > 2 * tokens:
                    return True
        return False

    def encode(self, text: str) -> Prompt:
        """Tokenize plain text."""
        if len(text) > _PIECE_CHARACTERS:
            (encoding,) = self._encoder.encode_batch([text], add_special_tokens=False)
        else:
            encoding = self._encoder.encode(text, add_special_tokens=False)
        return Prompt([self._real_ids.get(i, i) for i in encoding.ids], text, encoding.offsets)

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens=not keep_special)

    def fits(self, messages: Messages, tokens: int) -> bool:
        """Whether the prompt has at most `tokens`. A far longer one is not tokenized."""
        size = sum(len(message["content"]) for message in messages)
        return size <= tokens * MOST_CHARACTERS_A_TOKEN and len(self.render(messages).ids) <= tokens

    def render(
        self,
        messages: Messages,
        prefix: str = "",
        options: Mapping[str, Any] | None = None,
        tools: Sequence[Any] = (),
    ) -> Prompt:
        """The conversation, the generation prompt, then `prefix` as the start of the answer."""
        return self.encode(self.apply_template(messages, options, tools) + prefix)

    def apply_template(
        self,
        messages: Messages,
        options: Mapping[str, Any] | None = None,
        tools: Sequence[Any] = (),
    ) -> str:
        """The conversation and the generation prompt, as text for `encode`."""
        options = {"enable_thinking": False, **(options or {})}
        if reserved := self._reserved & set(options):
            raise InputError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")
        try:
            template = self.hf.get_chat_template(tools=list(tools) or None)
            if self.date and "strftime_now" in template:
                template = _with_date(template, self.date)
            text = self.hf.apply_chat_template(
                self._escape(list(messages)),
                chat_template=template,
                tokenize=False,
                add_generation_prompt=True,
                tools=self._escape(list(tools)) or None,
                **self._escape(options),
            )
        except Exception as error:  # a template is a program, and can raise any type
            name = self.hf.name_or_path
            raise InputError(
                f"the chat template of {name} refused the messages: {error}"
            ) from error
        text = _replace(self._control, lambda match: self._aliases[match[0]], text)
        return text.replace(self._mark, "")
