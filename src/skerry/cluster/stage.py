"""The actor that runs one stage on its node."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import ray

from skerry.cache.folder import CacheFolder
from skerry.cluster.cache import StageCache
from skerry.cluster.copies import Original, unpack
from skerry.cluster.messages import read_draws, read_step
from skerry.cluster.splitting import Node
from skerry.engine.pipelining import Answer, Order
from skerry.errors import SkerryError
from skerry.executor import CacheMemory, Executor, Limits, TakesDrafts
from skerry.planning.placement import Placement

PULSE_SECONDS = 0.25


@dataclass(frozen=True)
class Room:
    memory: int  # free for a model, on all devices together
    threads: int


class Host(Protocol):
    """Does on a node what loading does on a single machine, for some of the blocks."""

    def room(self) -> Room: ...

    def plan(self, blocks: range, context: int | None) -> Placement:
        """Reads no weights."""

    def prepare(self, blocks: range, context: int | None) -> Placement:
        """Gives the blocks their formats, and settles the plan that `start` follows."""

    def start(self, limits: Limits) -> tuple[Executor, CacheMemory, CacheFolder | None]: ...


HostMaker = Callable[[Node], Host]


@dataclass(frozen=True)
class Started:
    limits: Limits
    takes_drafts: bool
    pages: bytes | None  # names all that decides the contents of its pages on disk, if it keeps any there


class Stage:
    """Calls run one at a time in the order in which they were made, but for `pulse`."""

    def open(self, original: Original, host_maker: bytes, node: Node) -> None:
        model = original.open_copy()
        self._host: Host = unpack(host_maker, model)(node)
        self._executor: Executor | None = None

    def room(self) -> Room:
        return self._host.room()

    def plan(self, blocks: range, context: int | None) -> Placement:
        return replace(self._host.plan(blocks, context), splits={})  # which would bring the layers with them

    def prepare(self, blocks: range, context: int | None) -> Placement:
        return replace(self._host.prepare(blocks, context), splits={})

    def start(self, limits: Limits) -> Started:
        executor, memory, folder = self._host.start(limits)
        self._executor, self._cache, self._next = executor, StageCache(memory, folder), 0
        return Started(executor.limits, isinstance(executor, TakesDrafts), folder.identity if folder else None)

    def step(self, message: bytes, draws: bytes | None, state: bytes | None = None) -> bytes | list[Answer]:
        """Gives the next stage's state, or with `draws` the answers.

        Steps count on those before them, so after one that failed here or earlier, only number 0 runs.
        """
        number, errands, chunks = read_step(message)
        if self._executor is None or number not in (0, self._next):
            raise SkerryError("an earlier step failed.")
        self._next = -1
        errands.run(self._cache, self._executor)
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        given = np.frombuffer(bytearray(state), np.float32).reshape(tokens, -1) if state else None
        result = self._executor.run(chunks, given) if chunks else np.empty(0)
        self._next = number + 1
        return result.tobytes() if draws is None else _answers(list(map(Order, chunks, read_draws(draws))), result)

    def find(self, name: bytes, key: int) -> bool:
        return self._cache.find(name, key)

    @ray.method(concurrency_group="pulse")
    def pulse(self) -> Iterator[list[np.ndarray] | None]:
        """For as long as the node is there, with the experts that fired if there was a step since the last beat.

        It is one call, since Ray holds back a new one while an earlier step waits for its input.
        """
        told = 0
        while executor := self._executor:
            latest = self._next
            yield None if latest == told else executor.fired_experts()
            told = latest
            time.sleep(PULSE_SECONDS)

    def close(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.close()


def _answers(orders: Sequence[Order], logits: np.ndarray) -> list[Answer]:
    ends = itertools.accumulate(order.chunk.outputs for order in orders)
    answers = [order.answer(logits[end - order.chunk.outputs : end]) for order, end in zip(orders, ends, strict=True)]
    return [each.copy() for each in answers]  # the next step overwrites the executor's logits
