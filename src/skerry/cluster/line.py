"""Stages that have started: steps go in at one end, and their answers come out at the other."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray

from skerry.cluster.cache import Errands, RemoteCache
from skerry.cluster.messages import draws_message, step_message
from skerry.cluster.nodes import Lost, blaming
from skerry.cluster.splitting import Node
from skerry.cluster.stage import PULSE_SECONDS, Started
from skerry.engine.pipelining import Answer, Order, Unavailable

# Ray takes a minute to give up a machine that has vanished without closing its sockets.
_SILENT_SECONDS = 8
_LEFT = "This process has left the Ray cluster. Load the model again."


@dataclass(frozen=True)
class Member:
    node: Node
    actor: Any


class Line:
    """An `engine.pipelining.Line`. Ray runs each stage's calls in order, and hands one's result to the next."""

    def __init__(self, members: Sequence[Member], started: Sequence[Started], is_joined: Callable[[], bool]) -> None:
        self.members, self.depth, self._is_joined = members, len(members), is_joined
        self.limits = replace(started[0].limits, pages=min(each.limits.pages for each in started))
        self.takes_drafts = all(each.takes_drafts for each in started)
        identity = hashlib.sha256(b"".join(each.pages or b"" for each in started)).digest()
        self.memory = RemoteCache(self._find, identity)
        self.folder = self.memory if started[0].pages else None
        self.failure: str | None = None  # once set, the line is of no more use
        self._silent: Member | None = None
        self._number = 0
        self._kept_drafts: Sequence[int] | None = None
        self._fired: list[list[np.ndarray]] = [[] for _ in members]
        self._pulses = [member.actor.pulse.remote() for member in members]

    def restart(self) -> None:
        self._number, self._kept_drafts = 0, None
        self.memory.take_calls()

    def submit(self, orders: Sequence[Order]) -> list[Any]:
        return self._send(self._errands(), orders)

    def flush(self) -> None:
        if (errands := self._errands()) != Errands(None, []):
            self._send(errands, ())

    def collect(self, ticket: list[Any], seconds: float) -> list[Answer] | None:
        self._check()
        try:
            answers: list[Answer] = ray.get(ticket[-1], timeout=seconds)
            return answers
        except ray.exceptions.GetTimeoutError:
            return None
        except ray.exceptions.RayError:  # every later stage repeats the first one's error
            self._results(ticket)
            raise

    def keep_drafts(self, counts: Sequence[int]) -> None:
        self._kept_drafts = counts

    def fired_experts(self) -> list[np.ndarray]:
        fired = list(self._fired)
        return [layer for stage in fired for layer in stage]

    def answering(self) -> list[Member]:
        return [member for member in self.members if member is not self._silent]

    def watch(self, closing: threading.Event) -> None:
        """Returns once the line has failed or `closing` is set. It counts its own naps, so being suspended is safe."""
        silences = [0.0] * self.depth
        while not closing.wait(PULSE_SECONDS) and not self.failure:
            if not self._is_joined():
                self.failure = _LEFT
                return
            try:
                for index, member in enumerate(self.members):
                    silences[index] = 0 if self._hear(index) else silences[index] + PULSE_SECONDS
                    if silences[index] > _SILENT_SECONDS:
                        self._silent = member
                        raise Lost(f"The cluster lost {member.node}, which was silent for {_SILENT_SECONDS} seconds.")
            except Lost as error:
                self._fail(error)

    def _hear(self, index: int) -> bool:
        pulse, node, heard = self._pulses[index], self.members[index].node, False
        while ray.wait([pulse], timeout=0)[0]:
            try:
                with blaming(node):
                    fired, heard = ray.get(next(pulse)), True
            except Exception as error:
                raise Lost(str(error) or f"The cluster lost {node}.") from None
            if fired is not None:
                self._fired[index] = fired
        return heard

    def _errands(self) -> Errands:
        kept, self._kept_drafts = self._kept_drafts, None
        return Errands(kept, self.memory.take_calls())

    def _send(self, errands: Errands, orders: Sequence[Order]) -> list[Any]:
        self._check()
        number, self._number = self._number, self._number + 1
        message, ticket = step_message(number, errands, [order.chunk for order in orders]), list[Any]()
        for member in self.members:
            draws = draws_message([order.draw for order in orders]) if member is self.members[-1] else None
            ticket.append(member.actor.step.remote(message, draws, *ticket[-1:]))
        return ticket

    def _find(self, name: bytes, key: int) -> bool:
        self._check()
        return all(self._results([member.actor.find.remote(name, key) for member in self.members]))

    def _results(self, references: list[Any]) -> list[Any]:
        results = []
        for member, reference in zip(self.members, references, strict=True):
            while not ray.wait([reference], timeout=PULSE_SECONDS)[0]:
                self._check()
            try:
                with blaming(member.node):
                    results.append(ray.get(reference))
            except Lost as error:
                self._fail(error)
                self._check()
        return results

    def _fail(self, error: Lost) -> None:
        self.failure = self.failure or f"{error} The model will be back once the other nodes, or new ones, hold it."

    def _check(self) -> None:
        if self.failure or not self._is_joined():
            raise Unavailable(self.failure or _LEFT)
