"""Turning a conversation into token ids, so that what users type always stays text."""

import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
from tokenizers import AddedToken, Tokenizer

from kvmeld_adapters.errors import InputError

Messages = Sequence[Mapping[str, Any]]

MOST_CHARACTERS_A_TOKEN = 32  # longer text is refused without being tokenized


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


class ChatTokenizer:
    """A tokenizer that knows its control tokens only under secret aliases.

    Control tokens that the chat template writes are renamed to their aliases. Those that come
    from a message keep their spelling, which this tokenizer reads as ordinary characters.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path} has no chat template")
        self.hf = tokenizer
        self.takes_tools = "tools" in str(tokenizer.chat_template)
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self"}
        self._reserved |= {"messages", "conversations"}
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
        spellings = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(spellings)
        self._control_start = re.compile(f"(?={spellings})(.)", re.DOTALL)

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
            return self._control_start.sub(rf"\1{self._mark}", value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str) -> Prompt:
        """Tokenize plain text."""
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
        options = {"enable_thinking": False, **(options or {})}
        if reserved := self._reserved & set(options):
            raise InputError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")
        try:
            text = self.hf.apply_chat_template(
                self._escape(list(messages)),
                tokenize=False,
                add_generation_prompt=True,
                tools=self._escape(list(tools)) or None,
                **self._escape(options),
            )
        except (jinja2.TemplateError, TypeError) as error:
            name = self.hf.name_or_path
            raise InputError(
                f"the chat template of {name} refused the messages: {error}"
            ) from error
        text = self._control.sub(lambda match: self._aliases[match[0]], text)
        return self.encode(text.replace(self._mark, "") + prefix)
