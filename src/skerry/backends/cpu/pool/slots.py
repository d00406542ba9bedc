"""Which experts have memory, and which give theirs up. Experts are numbered through all the layers."""

import numpy as np

from skerry.backends.cpu.pool.kernels import ABSENT, COMING, READY
from skerry.machine import reserve

_CANDIDATES = 16  # among this many of the least used, one of the right size goes first


class Slots:
    """Each expert has a mapping of exactly its size, so formats can mix in any way and waste nothing."""

    def __init__(self, sizes: np.ndarray, capacity: int) -> None:
        self.states, self.usage = np.full(len(sizes), ABSENT, np.int32), np.zeros(len(sizes), np.float32)
        self.capacity, self.held = capacity, 0
        self._sizes: list[int] = sizes.tolist()
        self._memory: dict[int, np.ndarray] = {}

    def claim(self, experts: list[int], keep: list[int]) -> dict[int, np.ndarray]:
        """Memory for as many of the first `experts` as can have it while those in `keep` stay. They become COMING."""
        claimed: dict[int, np.ndarray] = {}
        victims = self._least_used(keep, len(experts)) if experts else []
        for expert in experts:
            size, memory = self._sizes[expert], None
            while memory is None and self.held + size > self.capacity:
                victims = victims or self._least_used(keep, len(experts))
                if not victims:
                    return claimed
                # Memory that changes hands costs no page faults.
                victim = next((each for each in victims[:_CANDIDATES] if self._sizes[each] == size), victims[0])
                victims.remove(victim)
                memory = self._evict(victim, size)
            self.states[expert] = COMING
            claimed[expert] = self._memory[expert] = reserve(size) if memory is None else memory
            self.held += size
        return claimed

    def shed(self) -> bool:
        """Evicts down to the capacity, and says whether that was possible."""
        while self.held > self.capacity and (victims := self._least_used([], 0)):
            for victim in victims:
                if self.held > self.capacity:
                    self._evict(victim, 0)
        return self.held <= self.capacity

    def _least_used(self, keep: list[int], wanted: int) -> list[int]:
        usage = np.where(self.states == READY, self.usage, np.inf)
        usage[keep] = np.inf
        count = min(wanted + _CANDIDATES, len(usage))
        least = usage.argpartition(count - 1)[:count]
        least = least[usage[least].argsort()]
        victims: list[int] = least[usage[least] < np.inf].tolist()
        return victims

    def _evict(self, expert: int, wanted_size: int) -> np.ndarray | None:
        self.states[expert] = ABSENT
        memory = self._memory.pop(expert)
        self.held -= len(memory)
        return memory if len(memory) == wanted_size else None

    def keep_only_ready(self) -> None:
        """Puts the accounts right after any interruption. No reader may be running."""
        self.states[self.states != READY] = ABSENT
        self._memory = {expert: memory for expert, memory in self._memory.items() if self.states[expert] == READY}
        self.held = sum(len(memory) for memory in self._memory.values())

    def clear(self) -> None:
        self.states[:] = ABSENT
        self.keep_only_ready()
