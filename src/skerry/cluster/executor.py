"""A model on a cluster. A thread watches its stages, and starts them anew after a loss."""

import atexit
import logging
import threading
import time
import weakref
from collections.abc import Sequence

import numpy as np

from skerry.cluster.crew import Crew, Job
from skerry.cluster.layout import Layout
from skerry.cluster.line import Line
from skerry.cluster.nodes import Lost, in_words, live_nodes
from skerry.engine.pipelining import Order, Unavailable
from skerry.errors import SkerryError
from skerry.executor import Chunk

_MUSTER_SECONDS = 20
_LOOK_SECONDS = 1
_LONGEST_PAUSE = 30  # seconds between tries, while no node comes or goes
_CLOSING_SECONDS = 30
_LEAST_HELD = 0.9  # of the bytes that were in memory at first. Reading the rest from disk would be no recovery


def planned(address: str, job: Job) -> Layout:
    """What loading would do, with no weights read."""
    crew = Crew(address, job)
    try:
        return crew.lay_out(crew.muster(), job.context)
    finally:
        crew.close()


class ClusterExecutor:
    """An `engine.pipelining.Pipeline`. Its actors go when it is closed or dropped, or the process ends."""

    def __init__(self, address: str, job: Job) -> None:
        crew = Crew(address, job)
        try:
            layout, line = crew.start(crew.lay_out(crew.muster(), job.context), job.context)
        except BaseException:
            crew.close()
            raise
        self.limits, self._keeper = line.limits, _Keeper(crew, layout, line)
        weakref.finalize(self, crew.closing.set)

    @property
    def layout(self) -> Layout:
        """The latest that has started."""
        return self._keeper.layout

    @property
    def outage(self) -> str | None:
        return self._keeper.line.failure

    def line(self) -> Line:
        if (line := self._keeper.line).failure:
            raise Unavailable(line.failure)
        return line

    def run(self, chunks: Sequence[Chunk], state: np.ndarray | None = None) -> np.ndarray:
        line = self.line()
        ticket = line.submit([Order(chunk) for chunk in chunks])
        while (answers := line.collect(ticket, _LOOK_SECONDS)) is None:
            pass
        return np.concatenate(answers)

    def fired_experts(self) -> list[np.ndarray]:
        return self._keeper.line.fired_experts()

    def close(self) -> None:
        self._keeper.close()


class _Keeper(threading.Thread):
    def __init__(self, crew: Crew, layout: Layout, line: Line) -> None:
        super().__init__(name="skerry-cluster", daemon=True)
        self._crew, self._first = crew, layout
        self.layout, self.line = layout, line
        atexit.register(self.close)  # which then runs before Ray's own
        self.start()

    def close(self) -> None:
        self._crew.closing.set()
        self.join(_CLOSING_SECONDS)

    def run(self) -> None:
        crew, log = self._crew, logging.getLogger("skerry")
        try:
            while self._is_wanted():
                self.line.watch(crew.closing)
                if self._is_wanted():
                    log.warning(self.line.failure)
                    crew.dismiss()
                    if self._recover():
                        log.warning(f"The model is back, on {self.layout.placement.name}.")
        except Exception as error:
            self.line.failure = f"The cluster failed, and the model must be loaded again. {in_words(error)}"
        finally:
            crew.close()
            atexit.unregister(self.close)

    def _is_wanted(self) -> bool:
        return not self._crew.closing.is_set() and self._crew.connection.is_open

    def _recover(self) -> bool:
        """Tries at once, whenever a node comes or goes, and at growing intervals, since memory may come free too."""
        loss, pause, due, seen = self.line.failure, _LOOK_SECONDS, 0.0, None
        while self._is_wanted():
            if (nodes := live_nodes()) != seen or time.monotonic() > due:
                try:
                    self.layout, self.line = self._restart()
                    return True
                except SkerryError as error:
                    self.line.failure = f"{loss} So far: {error}"
                pause = min(2 * pause, _LONGEST_PAUSE)
                due, seen = time.monotonic() + pause, nodes
            self._crew.closing.wait(_LOOK_SECONDS)
        return False

    def _restart(self) -> tuple[Layout, Line]:
        """With the context that requests have been checked against."""
        crew, context = self._crew, self._first.placement.context
        members, complaints = crew.muster_some(_MUSTER_SECONDS)
        try:
            layout = crew.lay_out(members, context)
        except SkerryError as error:
            if isinstance(error, Lost):
                crew.dismiss()
            raise SkerryError(" ".join([str(error), *complaints])) from None
        if layout.placement.refusal or (layout.is_pooled and layout.held_bytes < _LEAST_HELD * self._first.held_bytes):
            names = ", ".join(member.node.name for member in members)
            raise SkerryError(" ".join([f"there is too little memory on {names}.", *complaints]))
        try:
            return crew.start(layout, context)
        except SkerryError:
            crew.dismiss()
            raise
