"""The one thread that runs the model's steps, for every request."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from skerry.api.answering.batching import Batch, Batchable
from skerry.api.model import Model
from skerry.engine import Generation
from skerry.engine.pipelining import Unavailable
from skerry.errors import SkerryError
from skerry.server.errors import Failure, as_failure, log_fault

_WAKE_UPS = 100  # a second, for all streams together
_LONGEST_GATHERING = 0.25  # seconds, however many streams there are


class Ticket:
    """One request's streams. The pump adds to `results`, and the event loop takes from there."""

    def __init__(self, streams: Sequence[Batchable], gathering: float) -> None:
        """Pieces that come within `gathering` seconds of the last wake-up wait for the next, unless they end it."""
        self.streams, self.gathering = streams, gathering
        self.results: deque[tuple[int, Any]] = deque()  # a stream's index, and its piece or Failure
        self.ready = asyncio.Event()
        self.due = 0.0

    def fail(self, failure: Failure) -> None:
        self.results.append((0, failure))
        self.ready.set()

    def close(self) -> None:
        for stream in self.streams:
            stream.close()


@dataclass(frozen=True)
class _Member:
    """A stream in the batch. Any fault in making its pieces is its own, and does not stop the pump."""

    ticket: Ticket
    index: int
    stream: Batchable

    @property
    def request(self) -> Generation:
        return self.stream.request

    @property
    def ended(self) -> bool:
        return self.stream.ended

    def start(self) -> None:
        self.stream.start()

    def close(self) -> None:
        self.stream.close()

    def __next__(self) -> Any:
        try:
            return next(self.stream)
        except StopIteration:
            raise
        except Exception as error:
            self.close()
            if isinstance(error, Unavailable):
                raise _unavailable(str(error)) from None
            raise Failure(500, str(error)) if isinstance(error, SkerryError) else as_failure(error) from None


class Pump:
    """Its methods are for the event loop's thread."""

    def __init__(self, model: Model) -> None:
        self.failure: Failure | None = None  # once set, the engine is dead or stalled for good
        self.step_began: float | None = None  # None between steps
        self.slowest_step = 0.0
        self._model, self._batch = model, model.batch()
        self._open: set[Ticket] = set()
        self._inbox: SimpleQueue[Ticket | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="skerry-pump", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def check(self) -> None:
        if self.failure:
            raise Failure(self.failure.status, str(self.failure), self.failure.code)
        if outage := self._model.outage:
            raise _unavailable(outage)

    def submit(self, ticket: Ticket) -> None:
        """It must be released afterwards."""
        self.check()
        self._open.add(ticket)
        self._inbox.put(ticket)

    def release(self, ticket: Ticket) -> None:
        """The step in progress is the last that works for it."""
        self._open.discard(ticket)
        ticket.close()

    def fail(self, cause: str) -> None:
        self.failure = self.failure or Failure(503, f"The engine {cause}. Start the server again.", "engine_failed")
        for ticket in self._open:
            ticket.fail(self.failure)

    async def stop(self) -> None:
        self._inbox.put(None)
        while self._thread.is_alive() and not self.failure:
            await asyncio.sleep(0.01)

    def _run(self) -> None:
        try:
            self._pump(self._batch)
        except BaseException as error:
            log_fault("The engine died", error)
            self._loop.call_soon_threadsafe(self.fail, f"died with {type(error).__name__}")

    def _pump(self, batch: Batch) -> None:
        unread: set[Ticket] = set()
        while self._admit(batch):
            self.step_began = began = time.monotonic()
            results = batch.step()
            self.step_began, now = None, time.monotonic()
            self.slowest_step = max(self.slowest_step, now - began)
            for member, result in results:
                member.ticket.results.append((member.index, result))
                unread.add(member.ticket)
                if member.ended:
                    member.ticket.due = 0
            # The event loop shares the cores and the interpreter with the steps, so it is woken sparingly.
            if due := [ticket for ticket in unread if ticket.due <= now]:
                unread.difference_update(due)
                for ticket in due:
                    ticket.due = now + max(ticket.gathering, min(len(results) / _WAKE_UPS, _LONGEST_GATHERING))
                self._loop.call_soon_threadsafe(_wake, due)

    def _admit(self, batch: Batch) -> bool:
        """Sleeps until there is work. False means stop."""
        while not len(batch) or not self._inbox.empty():
            if (ticket := self._inbox.get()) is None:
                return False
            for index, stream in enumerate(ticket.streams):
                batch.add(_Member(ticket, index, stream))
        return True


def _unavailable(cause: str) -> Failure:
    return Failure(503, cause, "cluster_unavailable")


def _wake(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        ticket.ready.set()
