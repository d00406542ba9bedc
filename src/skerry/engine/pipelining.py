"""The step loop for an executor that works on several steps at once, as a line of stages does."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from skerry.cache.folder import Folder
from skerry.engine.engine import Engine
from skerry.engine.prefixes import Prefixes
from skerry.engine.requests import Generation, Request
from skerry.engine.sampler import Draw
from skerry.engine.scheduler import Step
from skerry.engine.speculation.cost import StepCost
from skerry.errors import SkerryError
from skerry.executor import CacheMemory, Chunk, Executor, Limits, TakesDrafts

_PATIENCE = 0.1  # seconds of waiting for a step, before new requests get a look

Answer = np.ndarray | list[int]  # a chunk's logits, or the tokens that were drawn from them


class Unavailable(SkerryError):
    """The model cannot compute just now, and may be able to later."""


@dataclass(frozen=True, slots=True)
class Order:
    """A chunk, and how to choose its tokens where its logits are, if nothing else is wanted of them."""

    chunk: Chunk
    draw: Draw | None = None

    def answer(self, logits: np.ndarray) -> Answer:
        return (self.draw and self.draw.tokens(logits, self.chunk.draft)) or logits


class Line(TakesDrafts, Protocol):
    """Steps and calls on `memory` and `folder` take effect in the order in which they were made, and return at once."""

    limits: Limits
    depth: int  # steps that it can work on at once
    takes_drafts: bool

    @property
    def memory(self) -> CacheMemory: ...

    @property
    def folder(self) -> Folder | None: ...

    def restart(self) -> None:
        """The steps that follow count on nothing from those before, which may have failed."""

    def submit(self, orders: Sequence[Order]) -> Any:
        """Gives a ticket for `collect`."""

    def collect(self, ticket: Any, seconds: float) -> list[Answer] | None:
        """None if the step has not ended by then."""

    def flush(self) -> None:
        """No step follows for now, so calls must not wait for one."""


class Pipeline(Executor, Protocol):
    @property
    def outage(self) -> str | None: ...

    def line(self) -> Line:
        """Raises `Unavailable` in an outage. After one it is another line, with an empty cache and other limits."""


class PipelinedEngine(Engine):
    """A chunk counts as computed once it is submitted, since whatever is submitted later runs after it in each stage.

    So a prompt's chunks follow each other down the line, and pages are shared, freed and reused as on one machine.
    """

    def __init__(self, pipeline: Pipeline, drafting: StepCost | None = None) -> None:
        line, self._pipeline = pipeline.line(), pipeline
        super().__init__(pipeline, line.memory, line.folder, drafting)
        self._line: Line | None = line  # None while the accounts cannot be trusted
        self._flights: deque[tuple[Step, Any]] = deque()

    @property
    def outage(self) -> str | None:
        return self._pipeline.outage

    def _retire(self) -> None:
        if self._line:
            with suppress(Unavailable):
                self.scheduler.retire()
                self._line.flush()

    def _step(self, executor: Executor) -> None:
        """An interrupt during the wait costs nothing. One at any other moment costs the cache."""
        try:
            line, known, self._line = self._pipeline.line(), self._line, None
            if line is not known:
                self._restart(line)
            self._fill(line)
            self._line = line
            if self._flights and (answers := line.collect(self._flights[0][1], _PATIENCE)) is not None:
                self._line = None
                self._land(line, answers)
                self._fill(line)  # the stages work while callers read their results
                self._line = line
        except SkerryError as error:
            self._line = None
            self.scheduler.fail_all(error)

    def _restart(self, line: Line) -> None:
        self._flights.clear()
        line.restart()
        self.limits = line.limits
        self.scheduler.restart(line.limits, Prefixes(line.limits, line.memory, line.folder))

    def _fill(self, line: Line) -> None:
        """Drafts must be settled before any other step, so only a sequence that is alone gets them."""
        flights, scheduler = self._flights, self.scheduler
        while len(flights) < line.depth and not (flights and _has_drafts(flights[0][0])):
            if not (step := scheduler.schedule(line.depth, len(flights))):
                line.flush()
                return
            if self._drafter and line.takes_drafts and not flights and scheduler.requests == 1:
                step = self._drafter.extend(step, line.limits)
            flights.append((step, line.submit([_order(request, chunk) for request, chunk in step])))
            for request, chunk in step:
                request.awaited += chunk.outputs > 0
                if not chunk.drafted:
                    self._account(request, chunk)

    def _land(self, line: Line, answers: list[Answer]) -> None:
        step, _ = self._flights.popleft()
        self._steps += 1
        for (request, chunk), answer in zip(step, answers, strict=True):
            request.awaited -= chunk.outputs > 0
            if chunk.outputs and not request.finished:
                rows = np.empty((len(answer), 0)) if isinstance(answer, list) else answer
                self.chooser.give(request, chunk, rows, answer if isinstance(answer, list) else ())
        if self._drafter and _has_drafts(step):
            self._account(*self._drafter.settle(step, line)[0])

    def _account(self, request: Request[Any], chunk: Chunk) -> None:
        self._computed += len(chunk.tokens)
        self.scheduler.computed(request, chunk.start + len(chunk.tokens))


def _has_drafts(step: Step) -> bool:
    return any(chunk.drafted for _, chunk in step)


def _order(request: Request[Any], chunk: Chunk) -> Order:
    return Order(chunk, request.draw() if chunk.outputs and isinstance(request, Generation) else None)
