"""A request's events in OpenAI's shapes."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from kvmeld.events import Delta, Done, RequestError
from kvmeld.request import ChatRequest

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, kind)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


class Completion:
    def __init__(self, request: ChatRequest, model: str) -> None:
        self._request = request
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, events: AsyncIterator[Delta | Done]) -> Json:
        results = [event async for event in events]
        deltas, done = [event for event in results if isinstance(event, Delta)], results[-1]
        assert isinstance(done, Done)
        message = {"role": "assistant", "content": "".join(delta.text for delta in deltas)}
        return self._head | {
            "object": "chat.completion",
            "choices": [self._choice({"message": message}, deltas, done.finish_reason)],
            "usage": _usage(done, len(deltas)),
            "collaboration": self._collaboration(done),
        }

    async def stream(self, events: AsyncIterator[Delta | Done]) -> AsyncIterator[str]:
        yield self._chunk([self._choice({"delta": {"role": "assistant", "content": ""}}, [])])
        count = 0
        try:
            async for event in events:
                if isinstance(event, Done):
                    yield self._ending(event, count)
                    break
                count += 1
                if event.text or self._request.return_token_ids:
                    yield self._chunk([self._choice({"delta": {"content": event.text}}, [event])])
        except RequestError as error:
            yield _sse(error_body(error))
        yield "data: [DONE]\n\n"

    def _ending(self, done: Done, count: int) -> str:
        choices = [self._choice({"delta": {}}, [], done.finish_reason)]
        collaboration = self._collaboration(done)
        if not self._request.stream_options.include_usage:
            return self._chunk(choices, collaboration=collaboration)
        usage = _usage(done, count)
        return self._chunk(choices) + self._chunk([], usage=usage, collaboration=collaboration)

    def _chunk(self, choices: list[Json], **extra: Json) -> str:
        return _sse(self._head | {"object": "chat.completion.chunk", "choices": choices} | extra)

    def _choice(self, content: Json, deltas: list[Delta], finish: str | None = None) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
        if self._request.return_token_ids:
            choice["token_ids"] = [delta.token for delta in deltas]
        return choice

    def _collaboration(self, done: Done) -> Json:
        result: Json = {"method": done.method, "adapters": done.adapters}
        result["draft_tokens"] = len(done.draft_ids)
        if self._request.return_draft and done.draft is not None:
            result["draft"] = done.draft
            if self._request.return_token_ids:
                result["draft_token_ids"] = done.draft_ids
        result["timings_ms"] = {stage: round(s * 1000, 3) for stage, s in done.seconds.items()}
        return result


def _usage(done: Done, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": done.prompt_tokens + completion_tokens,
    }


def _sse(data: Json) -> str:
    # ASCII only: some clients would take a raw U+2028 or U+0085 for the end of the line.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
