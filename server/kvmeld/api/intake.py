"""From an HTTP request to a chat request: who sent it, and whether it is within the limits."""

import asyncio
import secrets

from fastapi import Request
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from kvmeld.api.json_size import JsonMeter
from kvmeld.events import RequestError
from kvmeld.request import ChatRequest
from kvmeld.settings import Settings
from kvmeld_adapters.errors import explain

_BODY_SECONDS = 60
_INLINE_BYTES = 16_384  # a larger body is parsed on a thread


def authorize(http: Request, settings: Settings) -> str:
    """Return the caller's scope: callers of one scope may share cached prefixes."""
    scheme, _, key = http.headers.get("authorization", "").partition(" ")
    given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    matches = [secrets.compare_digest(given, known.encode()) for known in settings.api_key]
    if matches and not any(matches):
        raise RequestError("send the API key as a bearer token", None, "invalid_api_key", 401)
    return f"key {matches.index(True)}" if matches else ""


async def read_request(http: Request, settings: Settings) -> ChatRequest:
    chunks, size, limit = [], 0, int(settings.max_body_size)
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in http.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    raise RequestError(f"the body is over the limit of {limit} bytes")
    except (ClientDisconnect, TimeoutError) as error:
        raise RequestError(f"the body must arrive in full within {_BODY_SECONDS} s") from error
    if size > _INLINE_BYTES:
        return await asyncio.to_thread(parse_request, b"".join(chunks), settings)
    return parse_request(b"".join(chunks), settings)


def parse_request(body: bytes, settings: Settings) -> ChatRequest:
    meter = JsonMeter(settings.max_json_values)
    meter.add(body)
    try:
        request = ChatRequest.model_validate_json(
            body.decode("utf-8-sig"), context={"max_messages": settings.max_messages}
        )
    except UnicodeError as error:
        raise RequestError("the body must be JSON in UTF-8") from error
    except ValidationError as error:
        message = explain(error).replace("Extra inputs are not permitted", "not supported")
        param = ".".join(map(str, error.errors()[0]["loc"]))
        raise RequestError(message[:1000], param[:200] or None) from error
    for field in "messages", "sharer_messages":
        for call in (call for each in getattr(request, field) or () for call in each.tool_calls):
            meter.add(call.function.arguments.encode(), field)  # JSON inside a string
    for name, limit in ("n", settings.max_n), ("max_draft_tokens", settings.max_draft_tokens):
        if (getattr(request, name) or 0) > limit:
            raise RequestError(f"{name} is over this server's limit of {limit}", name)
    if request.return_draft and settings.forbid_return_draft:
        raise RequestError("this server does not return drafts", "return_draft")
    return request
