"""Times a program's stages, and counts what each had to read and multiply."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skerry.backends.cpu.kernels.scheduling import Stage, Tally

_TALLY = Stage.names.index("tally")


class Work(NamedTuple):
    bytes: float = 0  # that it must read, each counted once
    byte_multiply_adds: float = 0  # one of 16-bit integers counts as two
    float_multiply_adds: float = 0


@dataclass(frozen=True)
class Label:
    """What a profile says of a call. The defaults are its kernel's name, and the bytes of its buffers."""

    operation: str = "row passes"
    name: str = ""
    work: Callable[[], Work] | None = None  # of the latest step


class StageTotals(NamedTuple):
    operation: str
    name: str
    seconds: float
    serial_seconds: float  # of those, as a single item
    barriers: int  # times that it had several items, and so ended in a wait for other threads
    work: Work


class StageClock:
    """Runs until it is stopped. `labels` are those of the rows of `stages`."""

    def __init__(self, stages: np.ndarray, labels: Mapping[int, Label]) -> None:
        self._stages, self._labels = stages, labels
        self._tallies = np.zeros((len(stages), len(Tally.names)), np.int64)
        self._work = np.zeros((len(stages), len(Work._fields)))
        self.counting_seconds = 0.0  # which the steps would not have taken without it
        stages[:, _TALLY] = self._tallies.ctypes.data + self._tallies.strides[0] * np.arange(len(stages))

    def count_step(self) -> None:
        started = time.perf_counter()
        for index, label in self._labels.items():
            if label.work:
                self._work[index] += label.work()
        self.counting_seconds += time.perf_counter() - started

    def stop(self) -> list[StageTotals]:
        """Stages of the same name are summed, over the layers and the steps. Those that never ran are left out."""
        self._stages[:, _TALLY] = 0
        rows = defaultdict(list)
        for index, label in self._labels.items():
            rows[label.operation, label.name].append(index)
        totals = []
        for (operation, name), own in rows.items():
            serial, shared, barriers = self._tallies[own].sum(0).tolist()  # in the order of Tally's slots
            if serial or shared:
                work = Work(*self._work[own].sum(0).tolist())
                totals.append(StageTotals(operation, name, (serial + shared) / 1e9, serial / 1e9, barriers, work))
        return totals
