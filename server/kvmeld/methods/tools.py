"""Tool calls in an answer's text, found by transformers' response parser."""

import json
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from kvmeld.events import Call, RequestError
from kvmeld.request import ChatRequest
from kvmeld_adapters.models import LanguageModel

# The format of Hermes and Qwen, whose tokenizers do not describe it.
_TAGGED_JSON = {
    "start_anchor": "assistant",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
        },
    },
}


def _response_template(model: LanguageModel) -> dict[str, Any] | None:
    chat = str(model.tokenizer.hf.chat_template)
    tagged = "<tool_call>" in chat and "<function=" not in chat
    return getattr(model.tokenizer.hf, "response_template", None) or (
        _TAGGED_JSON if tagged else None
    )


def check_tools(model: LanguageModel, request: ChatRequest) -> None:
    used = any(message.role == "tool" or message.tool_calls for message in request.messages)
    if (used or request.offered_tools) and not model.tokenizer.takes_tools:
        message = f"the chat template of {model.name} has no place for tools"
        raise RequestError(message, "messages" if used else "tools")
    if request.offered_tools and not request.forced_tools and not _response_template(model):
        message = f"no parser knows how {model.name} writes a call: force one with tool_choice"
        raise RequestError(message, "tool_choice")


class CallReader:
    """Splits an answer into text and calls. A call that cannot be read stays text."""

    def __init__(self, model: LanguageModel, request: ChatRequest) -> None:
        self._names = {tool.function.name for tool in request.offered_tools}
        self._parser = None
        if not request.forced_tools:  # else the whole answer is one call, as JSON
            self._parser = ResponseParser(_response_template(model), prefix="")
        self._text, self._settled = "", 0  # text before that index has been returned or called
        self._in_call = self._given_up = False

    def push(self, text: str, last: bool) -> tuple[str, list[Call]]:
        """A character at a time, so that a broken call cannot take a good one with it."""
        parts = [self._push(character, False) for character in text] + [self._push("", last)]
        return "".join(part for part, _ in parts), [call for _, calls in parts for call in calls]

    def _push(self, text: str, last: bool) -> tuple[str, list[Call]]:
        self._text += text
        try:
            if not self._given_up:
                return self._read(text, last)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._given_up = True
        rest, self._settled = self._text[self._settled :], len(self._text)
        return rest, []

    def _read(self, text: str, last: bool) -> tuple[str, list[Call]]:
        if self._parser is None:
            return "", [self._call(json.loads(self._text))] if last else []
        before = self._parser._pos  # its events do not say how much text it is holding back
        events = self._parser.feed(text) + (self._parser.finalize()[1] if last else [])
        content, calls = "", []
        for event in events:
            if event["field"] != "tool_calls":
                content += event["text"] if event["type"] == "region_chunk" else ""
            elif event["type"] == "region_close":
                self._in_call = False
                calls.append(self._call(event["value"]))
            else:
                self._in_call = True
        if not self._in_call:
            self._settled = self._parser._pos
        elif content or calls:
            self._settled = before + len(content)
        return content, calls

    def _call(self, value: Any) -> Call:
        function = dict(value).get("function", value)
        if function["name"] not in self._names:
            raise ValueError("no such tool")
        arguments = function["arguments"]
        return Call(
            function["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)
        )
