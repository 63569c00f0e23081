"""The protocol without any input or output, which both clients share."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from kvmeld_client.types import Chunk, KvmeldError, Messages, Options

END = "data: [DONE]"

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


def body(messages: Messages, options: Options, stream: bool) -> dict[str, Any]:
    fields = {"messages": messages, **options}
    for name in ("messages", "sharer_messages"):
        if isinstance(text := fields.get(name), str):
            fields[name] = [{"role": "user", "content": text}]
    return fields | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})


def pause(outcome: httpx.Response | httpx.TransportError, attempt: int, retries: int) -> float:
    """Seconds until a failed request is sent again. Raises if it should not be."""
    backoff = min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE) * random.uniform(0.75, 1)
    if isinstance(outcome, httpx.TransportError):
        if attempt == retries or isinstance(outcome, httpx.ReadTimeout):
            raise outcome
        return backoff
    if attempt == retries or outcome.status_code not in (429, 503):
        raise _error(outcome.text, outcome.status_code)
    asked = outcome.headers.get("retry-after", "")
    return max(backoff, min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0)


def chunks(line: str) -> list[Chunk]:
    """What a stream's line holds: a chunk, or nothing."""
    if not line.startswith("data: {"):
        return []
    if "error" in (event := json.loads(text := line.removeprefix("data: "))):
        raise _error(text, None)
    return [Chunk.model_validate(event)]


def cut_short() -> KvmeldError:
    return KvmeldError("the stream ended before its answer did")


@contextmanager
def connection_errors() -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise KvmeldError(f"the connection to the server failed: {error!r}") from error


def _error(text: str, status: int | None) -> KvmeldError:
    try:
        error = json.loads(text)["error"]
        return KvmeldError(error["message"], status, error["code"], error["param"])
    except (ValueError, KeyError, TypeError):  # such as a proxy's own page
        return KvmeldError(f"the server answered {status}: {text:.200}", status)
