"""This module decides who may call the service, and refuses a call before its body is read.

With a token, every caller must send it. Without one, the service listens on loopback only, where a
web page in the operator's browser could still reach it. Two checks keep such a page out:

- A POST must be declared as JSON. A browser sends that to another site only with its consent.
- The Host header must name this computer. So a page cannot point its own domain at loopback.
"""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bst_jax.core.errors import UserError
from bst_jax.service.bodies import MAX_BODY_BYTES

TOKEN_VARIABLE = "BST_JAX_TOKEN"
OPEN_PATH = "/health"  # A load balancer's probe has no token.

_PATHS_WITHOUT_POST = (OPEN_PATH, "/metrics")  # The router refuses the method itself, with 405.
_TOO_LARGE = f"The body should have at most {MAX_BODY_BYTES:,} bytes. Send it in several calls."


def check_access(host: str, token: str | None) -> None:
    """Raises a `UserError` unless a service may listen on this host with this token."""
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise UserError(f"{TOKEN_VARIABLE} must be ASCII text without spaces, and not empty.")
    if token is None and not _is_loopback(host):
        raise UserError(
            f"--host={host} is not a loopback address, so the service needs a token. Set the "
            f"environment variable {TOKEN_VARIABLE} to a long random text."
        )


def guards(host: str, token: str | None) -> list[Middleware]:
    """Returns the middleware for a service that listens on this host, from the outside in."""
    if token:
        return [Middleware(_TokenGuard, token), Middleware(_BodyGuard)]
    own_names = ["localhost", "127.0.0.1", "[::1]", host]
    return [Middleware(TrustedHostMiddleware, own_names), Middleware(_BodyGuard)]


def lacks_token(scope: Scope) -> bool:
    """Returns whether a call of `OPEN_PATH` came without the token that the service needs."""
    return scope.get("lacks_token", False)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _TokenGuard:
    """This middleware requires the header `Authorization: Bearer TOKEN`."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self._app
        if scope["type"] == "http" and not self._has_token(Headers(scope=scope)):
            scope["lacks_token"] = True
            if scope["path"] != OPEN_PATH:
                detail = "The service needs its token, as the header `Authorization: Bearer TOKEN`."
                respond = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        await respond(scope, receive, send)

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self._token)


class _BodyGuard:
    """This middleware requires a POST to be JSON of at most `MAX_BODY_BYTES`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self._app
        if scope.get("method") == "POST" and scope["path"] not in _PATHS_WITHOUT_POST:
            respond = _refusal(Headers(scope=scope)) or respond
            receive = _limited(receive)
        await respond(scope, receive, send)


def _refusal(headers: Headers) -> JSONResponse | None:
    """Returns the answer to a POST whose headers already show that it must be refused."""
    media_type = headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        detail = "A POST needs the header `Content-Type: application/json`."
        return JSONResponse({"detail": detail}, 415)
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return JSONResponse({"detail": _TOO_LARGE}, 413)
    return None


def _limited(receive: Receive) -> Receive:
    """Counts a body's bytes as they arrive, since a chunked body does not state its length."""
    size = 0

    async def receive_and_count() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        return message

    return receive_and_count
