"""How many answers may be running or waiting."""

from collections.abc import Iterator
from contextlib import contextmanager

from skerry.server.errors import Failure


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
