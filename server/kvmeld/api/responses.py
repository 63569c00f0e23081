"""A request's events in OpenAI's shapes."""

import asyncio
import json
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any

from kvmeld.events import Call, Candidate, Delta, Done, Drafted, RequestError, Work
from kvmeld.workers.pool import Ticket

Json = dict[str, Any]

LAST_EVENT = "data: [DONE]\n\n"

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_KEEP_ALIVE_SECONDS = 1.0
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, kind)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


class Completion:
    def __init__(self, ticket: Ticket, request_id: str, model: str) -> None:
        self._ticket, self._request = ticket, ticket.request
        self._head = {"id": request_id, "created": int(time.time()), "model": model}
        self._tokens, self._calls = 0, Counter[int]()

    async def whole(self) -> list[bytes]:
        """The response's JSON, in parts. Log-probabilities, its bulk, are encoded as they come."""
        answers: list[list[Delta]] = [[] for _ in range(self._request.n)]
        logprobs: list[list[bytes]] = [[] for _ in answers]
        while not isinstance(event := await self._ticket.receive(), Done):
            if isinstance(event, Delta):
                if event.candidates:
                    entries = logprobs[event.choice]
                    entries.append(b"," * bool(entries) + _encode(_logprobs(event)).encode())
                    event = event._replace(candidates=())
                answers[event.choice].append(event)
                self._tokens += 1
        ending = {"usage": self._usage(event), "collaboration": self._collaboration(event)}
        parts = [_opened(self._head | {"object": "chat.completion"} | ending, '"choices":[')]
        for index, deltas in enumerate(answers):
            text = "".join(delta.text for delta in deltas)
            message: Json = {"role": "assistant", "content": text}
            if calls := [_call(call) for delta in deltas for call in delta.calls]:
                message |= {"content": text or None, "tool_calls": calls}
            choice = self._choice(index, {"message": message}, deltas, deltas[-1].finish)
            if choice.pop("logprobs"):
                parts += [_opened(choice, '"logprobs":{"content":['), *logprobs[index], b"]}}"]
            else:
                parts.append(_opened(choice, '"logprobs":null}'))
            parts.append(b"," if index + 1 < len(answers) else b"]}")
        return parts

    async def stream(self) -> AsyncIterator[str]:
        """Whatever has arrived goes out in one write."""
        opening = {"delta": {"role": "assistant", "content": ""}}
        text = "".join(self._chunk([self._choice(i, opening)]) for i in range(self._request.n))
        unfinished, last, inbox = self._request.n, list[Json](), self._ticket.inbox
        self._keep_alive()
        while True:
            if text and inbox.empty():
                yield text
                text = ""
            try:
                event = await self._ticket.receive()
            except RequestError as error:
                text += _sse(error_body(error))
                break
            if isinstance(event, Done):
                text += self._ending(last, event)
                break
            if event is None:
                text += ": keep-alive\n\n"
            elif isinstance(event, Drafted):
                text += self._chunk([self._choice(0, {"delta": {"draft": event.text}})])
            elif isinstance(event, Delta):
                text += self._delta(event)
                if event.finish:  # the last choice's end waits, to carry `collaboration`
                    last = [self._choice(event.choice, {"delta": {}}, finish=event.finish)]
                    unfinished -= 1
                    text += self._chunk(last) if unfinished else ""
        yield text + LAST_EVENT

    def _keep_alive(self, tokens_before: int | None = None) -> None:
        """Wake the stream after each second without a token, until the request ends."""
        ticket = self._ticket
        if not ticket.ended:
            if self._tokens == tokens_before and ticket.inbox.empty():
                ticket.inbox.put_nowait(None)
            loop = asyncio.get_running_loop()
            loop.call_later(_KEEP_ALIVE_SECONDS, self._keep_alive, self._tokens)

    def _delta(self, event: Delta) -> str:
        self._tokens += 1
        if not (event.text or event.calls or event.candidates or self._request.return_token_ids):
            return ""
        delta: Json = {"content": event.text}
        if event.calls:
            numbered = enumerate(event.calls, self._calls[event.choice])
            delta["tool_calls"] = [{"index": index} | _call(call) for index, call in numbered]
            self._calls[event.choice] += len(event.calls)
        return self._chunk([self._choice(event.choice, {"delta": delta}, [event])])

    def _ending(self, choices: list[Json], done: Done) -> str:
        collaboration = self._collaboration(done)
        if not self._request.stream_options.include_usage:
            return self._chunk(choices, collaboration=collaboration)
        usage = self._usage(done)
        return self._chunk(choices) + self._chunk([], usage=usage, collaboration=collaboration)

    def _chunk(self, choices: list[Json], **extra: Json) -> str:
        return _sse(self._head | {"object": "chat.completion.chunk", "choices": choices} | extra)

    def _choice(
        self, index: int, content: Json, deltas: Sequence[Delta] = (), finish: str | None = None
    ) -> Json:
        choice = {"index": index, **content, "logprobs": None, "finish_reason": finish}
        if self._request.logprobs and deltas:
            choice["logprobs"] = {"content": [_logprobs(d) for d in deltas if d.candidates]}
        if self._request.return_token_ids:
            choice["token_ids"] = [delta.token for delta in deltas]
        return choice

    def _usage(self, done: Done) -> Json:
        sharer = done.work.get("sharer", Work())
        return {
            "prompt_tokens": done.prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": done.prompt_tokens + self._tokens,
            "sharer_prompt_tokens": sharer.prompt,
            "sharer_completion_tokens": sharer.generated,
        }

    def _collaboration(self, done: Done) -> Json:
        result: Json = {"method": done.method, "adapters": done.adapters}
        result["draft_tokens"] = len(done.draft_ids)
        if self._request.return_draft and done.draft is not None:
            result["draft"] = done.draft
            if self._request.return_token_ids:
                result["draft_token_ids"] = done.draft_ids
        if done.confidence is not None:
            result["confidence"] = done.confidence
        result["timings_ms"] = {stage: round(s * 1000, 3) for stage, s in done.seconds.items()}
        return result


def _call(call: Call) -> Json:
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}


def _opened(fields: Json, more: str) -> bytes:
    """An object's JSON, with `more` in place of its closing brace."""
    return f"{_encode(fields)[:-1]},{more}".encode()


def _logprobs(delta: Delta) -> Json:
    own, *likeliest = map(_logprob, delta.candidates)
    return own | {"top_logprobs": likeliest}


def _logprob(candidate: Candidate) -> Json:
    raw, logprob = candidate
    return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": list(raw)}


def _sse(data: Json) -> str:
    # ASCII only: some clients would take a raw U+2028 or U+0085 for the end of the line.
    return f"data: {_encode(data)}\n\n"
