"""Who may ask, how much they may send, and how long they may keep the server waiting."""

import asyncio
import hashlib
import hmac
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from skerry.server.address import is_loopback
from skerry.server.errors import Failure, as_failure
from skerry.server.limits import Limits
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
                await failure.response(scope["path"])(scope, receive, counting)
        except asyncio.CancelledError:  # the process is exiting without waiting
            pass


class Places:
    """The queue's length. Only the event loop uses it."""

    def __init__(self, count: int) -> None:
        self.count, self.taken = count, 0

    @contextmanager
    def take(self, count: int) -> Iterator[None]:
        if self.taken + count > self.count:
            raise Failure(429, f"The queue of {self.count} is full. Try again shortly.", "rate_limit_exceeded")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count


async def read_body(request: Request, limits: Limits) -> bytes:
    too_large = Failure(413, f"The body is over the limit of {limits.body_bytes} bytes. Send less.", "body_too_large")
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.client_wait):
            while True:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise Failure(400, "The connection closed before the body ended.")
                body += message.get("body", b"")
                if len(body) > limits.body_bytes:
                    raise too_large
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise Failure(408, f"The body did not arrive within {limits.client_wait:g} seconds.") from None


def impatient_protocol(patience: float) -> type[asyncio.Protocol]:
    """HTTP that drops a client that has stopped reading, or does not finish its headers. uvicorn waits for ever."""

    class Impatient(H11Protocol):
        _unheard: asyncio.TimerHandle | None = None  # runs while a client has begun something that is no request yet

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)
            self._await_request(True)

        def data_received(self, data: bytes) -> None:
            earlier = self.cycle
            super().data_received(data)
            if self.cycle is not earlier:
                self._await_request(False)
            elif self.cycle is None or self.cycle.response_complete:
                self._await_request(True)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._await_request(False)

        def _await_request(self, waiting: bool) -> None:
            if waiting:
                self._unheard = self._unheard or self.loop.call_later(patience, self.transport.close)
            elif self._unheard:
                self._unheard.cancel()
                self._unheard = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._drop = self.loop.call_later(patience, self.transport.abort)  # closing would wait to send the rest

        def resume_writing(self) -> None:
            super().resume_writing()
            self._drop.cancel()

    return Impatient
