"""How much a client may send, and how long it may keep the server waiting."""

import asyncio
import math

from starlette.requests import ClientDisconnect, Request
from uvicorn.protocols.http.h11_impl import H11Protocol

from skerry.server.errors import Failure
from skerry.server.limits import Limits


async def read_body(request: Request, limits: Limits) -> bytes:
    """Starlette's own limit would answer in plain text, and not in the API's form."""
    too_large = Failure(413, f"The body is over the limit of {limits.body_bytes} bytes. Send less.", "body_too_large")
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.client_wait):
            async for part in request.stream():
                body += part
                if len(body) > limits.body_bytes:
                    raise too_large
    except ClientDisconnect:
        raise Failure(400, "The connection closed before the body ended.") from None
    except TimeoutError:
        raise Failure(408, f"The body did not arrive within {limits.client_wait:g} seconds.") from None
    return bytes(body)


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
            self._await_reading(math.inf)

        def _await_reading(self, unsent_before: float) -> None:
            """A slow client may take as long as it needs, so long as it keeps reading."""
            unsent = self.transport.get_write_buffer_size()
            if unsent < unsent_before:
                self._unread = self.loop.call_later(patience, self._await_reading, unsent)
            else:
                self.transport.abort()  # closing would wait to send the rest

        def resume_writing(self) -> None:
            super().resume_writing()
            self._unread.cancel()

    return Impatient
