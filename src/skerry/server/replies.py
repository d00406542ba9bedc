"""Carries a request's pieces to its client, as events or as one JSON body."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from skerry.server.errors import Failure, as_failure
from skerry.server.jobs import Json
from skerry.server.limits import Limits
from skerry.server.metrics import Metrics
from skerry.server.pump import Ticket
from skerry.server.writers import Event, Writer

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
)
_JSON_HEADER = (b"content-type", b"application/json")
# JSON may hold these bare, but some clients cut lines wherever Unicode does.
_LINE_BREAKS = tuple((chr(code).encode(), rb"\u%04x" % code) for code in (0x85, 0x2028, 0x2029))


def _encoded(value: Json) -> bytes:
    """A number such as 1e999, from a client or the model, has been read as infinity, which JSON cannot spell."""
    return to_json(value, inf_nan_mode="null")


class _Gone(Failure):
    def __init__(self) -> None:
        super().__init__(499, "The client disconnected.")


class EventOutlet:
    """Server-sent events."""

    gathering = 0.04

    def __init__(self, send: Send, writer: Writer, limits: Limits) -> None:
        self._send, self._writer, self._limits = send, writer, limits
        self.heartbeat_due = time.monotonic() + limits.heartbeat

    async def open(self, events: Iterable[Event]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await self.write(events)

    async def write(self, events: Iterable[Event], more: bool = True) -> None:
        if (body := b"".join(map(self._frame, events))) or not more:
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
            self.heartbeat_due = time.monotonic() + self._limits.heartbeat

    async def beat(self) -> None:
        await self.write(self._writer.heartbeat())

    async def close(self, events: Iterable[Event]) -> None:
        await self.write(events, more=False)

    async def fail(self, failure: Failure) -> None:
        await self.close(self._writer.failure(failure))

    @staticmethod
    def _frame(event: Event) -> bytes:
        if isinstance(event, bytes):
            return event + b"\n\n"
        name = f"event: {event['type']}\n".encode() if "type" in event else b""
        data = _encoded(event)
        for line_break, escape in _LINE_BREAKS:
            data = data.replace(line_break, escape)
        return name + b"data: " + data + b"\n\n"


class WholeOutlet:
    """One JSON body. If it is long in coming, blank lines go before it, which JSON allows and proxies take for life."""

    gathering = 1.0

    def __init__(self, send: Send, writer: Writer, limits: Limits, scope: Scope) -> None:
        self._send, self._writer, self._limits, self._scope = send, writer, limits, scope
        self.heartbeat_due = time.monotonic() + limits.status_wait
        self._started = False

    async def open(self, events: Iterable[Event]) -> None:
        await self.write(events)

    async def write(self, events: Iterable[Event]) -> None:
        """The writer builds the whole answer as it makes the events."""
        for _ in events:
            pass

    async def beat(self) -> None:
        await self._write(b"\n", more=True)
        self.heartbeat_due = time.monotonic() + self._limits.heartbeat

    async def close(self, events: Iterable[Event]) -> None:
        await self.write(events)
        await self._write(_encoded(self._writer.whole()), more=False)

    async def fail(self, failure: Failure) -> None:
        """Once the status is out, the body is left unfinished, so that no client takes it for an answer."""
        if not self._started:
            raise failure
        await self._write(bytes(failure.response(self._scope).body), more=True)

    async def _write(self, body: bytes, more: bool) -> None:
        if not self._started:
            self._started = True
            headers = [_JSON_HEADER] if more else [_JSON_HEADER, (b"content-length", b"%d" % len(body))]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


class Reply:
    def __init__(self, ticket: Ticket, writer: Writer, outlet: EventOutlet | WholeOutlet, metrics: Metrics) -> None:
        self._ticket, self._writer, self._outlet, self._metrics = ticket, writer, outlet, metrics

    async def deliver(self, receive: Receive, asked: float) -> None:
        listening, end = asyncio.create_task(self._await_disconnect(receive)), "finished"
        try:
            await self._relay(asked)
        except _Gone:
            end = "disconnected"
        except Exception as error:
            end = "failed"
            self._ticket.close()
            await self._outlet.fail(as_failure(error))
        finally:
            listening.cancel()
            self._metrics.endings.labels(end).inc()
            self._metrics.duration.observe(time.monotonic() - asked)

    async def _await_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._ticket.close()
        self._ticket.fail(_Gone())

    async def _relay(self, asked: float) -> None:
        ticket, writer, outlet, first = self._ticket, self._writer, self._outlet, True
        await outlet.open(writer.opening())
        while not writer.finished:
            if not ticket.results:
                ticket.ready.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(outlet.heartbeat_due - time.monotonic()):
                        await ticket.ready.wait()
            if first and ticket.results and not isinstance(ticket.results[0][1], Failure):
                first = False
                self._metrics.first_token.observe(time.monotonic() - asked)
            events: list[Event] = []
            for _ in range(len(ticket.results)):
                index, result = ticket.results.popleft()
                if isinstance(result, Failure):
                    await outlet.write(events)
                    raise result
                events += writer.take(index, result)
            await outlet.write(events)
            if time.monotonic() >= outlet.heartbeat_due:
                await outlet.beat()
            await asyncio.sleep(0)  # a fast model could otherwise keep this loop from ever yielding
        await outlet.close(writer.closing())
