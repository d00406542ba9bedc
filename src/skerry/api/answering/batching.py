"""Many streams, driven by one thread."""

from typing import Any, Protocol

from skerry.engine import Engine, Generation
from skerry.errors import SkerryError


class Batchable(Protocol):
    """A plain or a chat stream. While `request.results` is not empty, `next` takes one of them and does not wait."""

    @property
    def request(self) -> Generation: ...

    @property
    def ended(self) -> bool: ...

    def start(self) -> None: ...

    def close(self) -> None: ...

    def __next__(self) -> Any: ...


class Batch:
    """Made by `Model.batch`, for one thread. A stream leaves after its last piece or its error, or when it is closed.

    Any thread may close a stream.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._streams: dict[Generation, Batchable] = {}

    def __len__(self) -> int:
        return sum(not request.cancelled for request in self._streams)

    def __bool__(self) -> bool:
        return any(not request.cancelled for request in self._streams)

    def add(self, stream: Batchable) -> None:
        """One with `max_tokens=0` or a full context has `ended` already, and never gives a piece."""
        if not stream.ended:
            stream.start()
            if stream.request.engine_id != id(self._engine):
                raise SkerryError("This stream belongs to another model. Give each model a batch of its own.")
            self._streams[stream.request] = stream

    def step(self) -> list[tuple[Any, Any]]:
        """Run at most one step, and return each stream that got something, with its piece or its `SkerryError`.

        The list is empty after a step that only got part of the way through prompts.
        """
        for request in [request for request in self._streams if request.cancelled]:
            del self._streams[request]
        if self._streams:
            self._engine.advance(self._streams)
        results: list[tuple[Any, Any]] = []
        for request in [request for request in self._streams if request.results]:
            stream = self._streams[request]
            try:
                while request.results and not stream.ended:
                    results.append((stream, next(stream)))
            except SkerryError as error:
                results.append((stream, error))
            except StopIteration:  # closed by another thread
                pass
        return results

    def close(self) -> None:
        """Close every stream."""
        for stream in self._streams.values():
            stream.close()
