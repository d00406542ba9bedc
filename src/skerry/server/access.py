"""Who may ask, and the gate that every request passes."""

import asyncio
import hashlib
import hmac
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skerry.server.address import is_loopback
from skerry.server.errors import Failure, as_failure
from skerry.server.metrics import Metrics

_OPEN_PATHS = ("/", "/health")  # they tell nothing of the model or its users
_AUTHORITY = re.compile(r"(?:\[(?P<six>[0-9a-f:]+)\]|(?P<name>[a-z0-9.]+))(?::(?P<port>[0-9]+))?")


@dataclass(frozen=True)
class Access:
    loopback: bool
    api_key: str | None

    def check(self, path: str, headers: Headers) -> None:
        if self.loopback:
            _check_local(headers)
        if self.api_key is None or path in _OPEN_PATHS:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not sum(hmac.compare_digest(_digest(key), _digest(self.api_key)) for key in offered):
            raise Failure(
                401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY.", "invalid_api_key"
            )


def _digest(key: str) -> bytes:
    """Of one length, so that the time of a comparison does not even tell the key's."""
    return hashlib.sha256(key.encode()).digest()


def _check_local(headers: Headers) -> None:
    """Any web page can send requests to this machine, and can make its own name point here."""
    port = _local_port(headers.get("host", ""))
    if port is None:
        raise Failure(403, "The Host header must name this machine. Use localhost or 127.0.0.1.", "foreign_host")
    for origin in headers.getlist("origin"):
        if _local_port(origin.removeprefix("http://")) != port:
            raise Failure(403, "Requests from other sites' pages are refused.", "foreign_origin")


def _local_port(authority: str) -> str | None:
    found = _AUTHORITY.fullmatch(authority.lower())
    return (found["port"] or "80") if found and is_loopback(found["six"] or found["name"]) else None


@dataclass(frozen=True)
class Gate:
    """Middleware that admits and counts requests, and lets no exception reach uvicorn, which would log its message."""

    app: ASGIApp
    access: Access
    metrics: Metrics
    paths: frozenset[str]  # to count by name, since clients can make up any number of others

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def counting(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                self.metrics.responses.labels(
                    scope["path"] if scope["path"] in self.paths else "other", message["status"]
                ).inc()
            await send(message)

        try:
            self.access.check(scope["path"], Headers(scope=scope))
            await self.app(scope, receive, counting)
        except Exception as error:
            failure = as_failure(error)
            if not started:
                await failure.response(scope)(scope, receive, counting)
        except asyncio.CancelledError:  # the process is exiting without waiting
            pass
