"""The prefix cache of a cluster. Pages and snapshots stay on their nodes, and the engine holds only their keys."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import cast

import numpy as np

from skerry.cache.folder import CacheFolder
from skerry.executor import CacheMemory, Executor, TakesDrafts


class StageCache:
    """A stage's share. A key of 0 or more stands for bytes that it holds, and a negative one for a page in place."""

    def __init__(self, memory: CacheMemory, folder: CacheFolder | None) -> None:
        self._memory, self._folder = memory, folder
        self._held: dict[int, np.ndarray] = {}

    def hold_only(self, keys: Sequence[int]) -> None:
        self._held = {key: self._held[key] for key in keys if key in self._held}

    def read_slot(self, slot: int, key: int) -> None:
        self._held[key] = self._memory.read_slot(slot)

    def write_slot(self, slot: int, key: int, position: int) -> None:
        self._memory.write_slot(slot, self._held[key], position)

    def write_page(self, page: int, key: int) -> None:
        self._memory.write_page(page, self._held[key])

    def find(self, name: bytes, key: int) -> bool:
        if not self._folder or (contents := self._folder.read(name)) is None:
            return False
        self._held[key] = contents
        return True

    def keep(self, name: bytes, used_ns: int, key: int) -> None:
        if self._folder:
            self._folder.keep(name, used_ns, lambda: self._held[key] if key >= 0 else self._memory.read_page(~key))

    def remove(self, name: bytes) -> None:
        if self._folder:
            self._folder.remove(name)


@dataclass(frozen=True)
class Errands:
    """What every stage does before its next step."""

    kept_drafts: Sequence[int] | None = None
    calls: Sequence[Callable[[StageCache], None]] = ()

    def run(self, cache: StageCache, executor: Executor) -> None:
        if self.kept_drafts is not None:
            cast(TakesDrafts, executor).keep_drafts(self.kept_drafts)
        for call in self.calls:
            call(cache)


class RemoteCache:
    """A `CacheMemory` and a `Folder` whose arrays are keys. The stages drop what a key stood for once it is gone.

    `find` asks every stage to fetch an entry from its disk, and `identity` names all the stages together.
    """

    def __init__(self, find: Callable[[bytes, int], bool], identity: bytes) -> None:
        self._find, self._identity = find, identity
        self._keys = itertools.count()
        self._live: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._calls: list[Callable[[StageCache], None]] = []
        self._in_calls: list[np.ndarray] = []  # keys that must outlive their errands

    def take_calls(self) -> list[Callable[[StageCache], None]]:
        calls: list[Callable[[StageCache], None]] = []
        if self._calls:
            calls = [methodcaller("hold_only", list(self._live)), *self._calls]
        self._calls, self._in_calls = [], []
        return calls

    def read_page(self, page: int) -> np.ndarray:
        return np.array([~page])

    def write_page(self, page: int, contents: np.ndarray) -> None:
        self._calls.append(methodcaller("write_page", page, self._used(contents)))

    def read_slot(self, slot: int) -> np.ndarray:
        key = self._new_key()
        self._calls.append(methodcaller("read_slot", slot, self._used(key)))
        return key

    def write_slot(self, slot: int, contents: np.ndarray, position: int) -> None:
        self._calls.append(methodcaller("write_slot", slot, self._used(contents), position))

    def read(self, name: bytes) -> np.ndarray | None:
        key = self._new_key()
        return key if self._find(self._identity + name, int(key[0])) else None

    def keep(self, name: bytes, used_ns: int, contents: Callable[[], np.ndarray]) -> None:
        self._calls.append(methodcaller("keep", self._identity + name, used_ns, self._used(contents())))

    def remove(self, name: bytes) -> None:
        self._calls.append(methodcaller("remove", self._identity + name))

    def _new_key(self) -> np.ndarray:
        number = next(self._keys)
        key = self._live[number] = np.array([number])
        return key

    def _used(self, key: np.ndarray) -> int:
        self._in_calls.append(key)
        return int(key[0])
