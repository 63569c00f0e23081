"""Keeps other sites' web pages away from a server that has no API key.

A browser lets any page send a simple POST to any address, and names the page in `Origin`. A page
can also point its own domain at the server (DNS rebinding), and that domain is then in `Host`.
"""

from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kvmeld.api.asgi import refusal
from kvmeld.events import RequestError
from kvmeld.settings import Settings


class OriginGuard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._origins = app, set(settings.cors_origin)
        self._hosts = {*map(_hostname, ["localhost", settings.host, *settings.allowed_host])}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check(Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal(error) if error else self._app)(scope, receive, send)

    def _check(self, headers: Headers) -> RequestError | None:
        host, origin = headers.get("host"), headers.get("origin")
        if host and not self._is_own(_hostname(host)):
            message = f"the host {host!r:.100} is not allowed: name it with --allowed-host"
            return RequestError(message, None, "forbidden_host", 403)
        if origin is None or self._origins & {origin, "*"}:
            return None
        # Behind a proxy that rewrites `Host`, only the browser knows that the page is ours.
        if origin.partition("://")[2] == host or headers.get("sec-fetch-site") == "same-origin":
            return None
        message = f"the origin {origin!r:.100} is not allowed: name it with --cors-origin"
        return RequestError(message, None, "forbidden_origin", 403)

    def _is_own(self, name: str) -> bool:
        """No other site can own an IP address of ours, or a name under `localhost`."""
        if self._hosts & {name, "*"} or name.endswith(".localhost"):
            return True
        try:
            ip_address(name)
        except ValueError:
            return False
        return True


def _hostname(host: str) -> str:
    """In lower case, without a port, brackets or a closing dot."""
    try:
        return (urlsplit(f"//{host}").hostname or host).removesuffix(".")
    except ValueError:
        return host
