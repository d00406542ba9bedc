"""A recorded forward pass: a flat list of kernel calls over buffers that are laid out once."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from skerry.backends.cpu.clock import Label, StageClock, Work
from skerry.backends.cpu.descriptor import RowSet
from skerry.backends.cpu.kernels.scheduling import Stage
from skerry.backends.cpu.kernels.tiles import round_up
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import Native, Record
from skerry.machine import reserve

# Python sees Ctrl-C only between native calls. A decoding step is one call; a long prompt's is cut every few stages.
_TOKEN_STAGES_PER_CALL = 1024  # for each thread


@dataclass(eq=False)
class Buffer:
    """Rows of a step. It shares its memory with buffers that are not in use at the same time."""

    rows: RowSet
    row_bytes: int
    dtype: type[np.generic] = np.float32
    memory: np.ndarray = field(init=False)
    kept: bool = False

    @property
    def stride(self) -> int:
        return round_up(self.row_bytes, 64) | 64  # an odd number of cache lines spreads rows over the cache's sets

    @property
    def size(self) -> int:
        return self.rows.capacity * self.stride

    def keep(self) -> None:
        """Give it memory of its own, for Python to use before or after a step."""
        self.memory, self.kept = reserve(self.size), True

    def array(self, width: int) -> np.ndarray:
        """The current step's rows."""
        return self.all_rows(width)[: self.rows.count[0]]

    def all_rows(self, width: int) -> np.ndarray:
        return self.memory.view(self.dtype).reshape(self.rows.capacity, -1)[:, :width]


Argument: TypeAlias = "float | np.ndarray | Buffer | Sequence[Arguments]"


class Arguments:
    """A record still to be packed. A buffer fills its own slot and the one named `…_stride`."""

    def __init__(self, record: type[Record], **slots: Argument) -> None:
        self._record, self._slots = record, slots

    def buffers(self) -> Iterator[Buffer]:
        for value in self._slots.values():
            if isinstance(value, Buffer):
                yield value
            elif isinstance(value, Sequence):
                yield from (buffer for nested in value for buffer in nested.buffers())

    def pack(self, alive: list[np.ndarray]) -> np.ndarray:
        slots: dict[str, float | np.ndarray] = {}
        for name, value in self._slots.items():
            if isinstance(value, Buffer):
                slots[name], slots[f"{name}_stride"] = value.memory, value.stride
            elif isinstance(value, Sequence):
                slots[name] = np.array([nested.pack(alive) for nested in value])
            else:
                slots[name] = value
        alive += [value for value in slots.values() if isinstance(value, np.ndarray)]
        return self._record.pack(**slots)


@dataclass(frozen=True)
class Call:
    kernel: Native
    arguments: Arguments
    count: np.ndarray  # a counter
    items_per_count: int = 1
    label: Label = field(default_factory=Label)
    locate: Native | None = None  # if it is a product; see `Stage`
    foreseen: bool = False  # whether the product before it can tell which experts it will read

    def buffers(self) -> Iterator[Buffer]:
        return self.arguments.buffers()

    def full_label(self) -> Label:
        buffers = set(self.buffers())
        work = self.label.work or (lambda: Work(sum(each.rows.count[0] * each.row_bytes for each in buffers)))
        return replace(self.label, name=self.label.name or self.kernel.name, work=work)


@dataclass(frozen=True)
class Guard:
    """A call of one item that may halt the list. Then `detour` runs the next `covers` calls, as often as it likes."""

    call: Call
    covers: int
    detour: Callable[[Callable[[], None]], None]

    def buffers(self) -> Iterator[Buffer]:
        return self.call.buffers()


@dataclass(frozen=True)
class HostCall:
    """Python work, which cuts the list of kernel calls into segments."""

    run: Callable[[], None]
    uses: tuple[Buffer, ...]

    def buffers(self) -> Iterator[Buffer]:
        return iter(self.uses)


class Program:
    def __init__(self, calls: Sequence[Call | Guard | HostCall]) -> None:
        self.buffer_bytes = lay_out(calls)
        self._alive: list[np.ndarray] = []
        self._stages = np.zeros((len(calls), len(Stage.names)), np.int64)
        self._segments: list[range | HostCall] = []
        self._guards: dict[int, Guard] = {}
        self._calls: dict[int, Call] = {}
        for index, call in enumerate(calls):
            if isinstance(call, Guard):
                self._guards[index], call = call, call.call
            if isinstance(call, HostCall):
                self._segments.append(call)
                continue
            self._calls[index], arguments = call, call.arguments.pack(self._alive)
            self._alive += [arguments, call.count]
            self._stages[index] = Stage.pack(
                kernel=call.kernel.address, arguments=arguments, count=call.count, items_per_count=call.items_per_count
            )
            last = self._segments[-1] if self._segments else None
            if isinstance(last, range):
                self._segments[-1] = range(last.start, index + 1)
            else:
                self._segments.append(range(index, index + 1))
        self._address = self._stages.ctypes.data
        self._link_products()

    def _link_products(self) -> None:
        products = [(index, call.locate, call.foreseen) for index, call in self._calls.items() if call.locate]
        for (before, _, _), (index, locate, foreseen) in itertools.pairwise(products):
            if foreseen:
                self._stages[index, Stage.names.index("locate")] = locate.address
                self._stages[before, Stage.names.index("ahead")] = self._stages[index].ctypes.data

    def run(self, team: Team, tokens: int) -> None:
        most = max(_TOKEN_STAGES_PER_CALL * team.threads // tokens, 1)
        for segment in self._segments:
            if isinstance(segment, HostCall):
                segment.run()
            else:
                self._run_stages(team, segment.start, segment.stop, most)

    def start_clock(self) -> StageClock:
        return StageClock(self._stages, {index: call.full_label() for index, call in self._calls.items()})

    def _run_stages(self, team: Team, first: int, stop: int, most: int) -> None:
        while first < stop:
            count = min(most, stop - first)
            halted_after = team.run(self._address + first * self._stages.strides[0], count)
            first += halted_after or count
            if halted_after:
                guard = self._guards[first - 1]
                guard.detour(partial(self._run_stages, team, first, first + guard.covers, most))
                first += guard.covers


def lay_out(calls: Sequence[Call | Guard | HostCall]) -> int:
    """Gives the bytes that the buffers share, which leaves out the kept ones."""
    uses = [list(call.buffers()) for call in calls]
    for index, call in enumerate(calls):
        if isinstance(call, Guard):  # calls that may run again need all their buffers to the end
            uses[index + call.covers] = list(itertools.chain(*uses[index + 1 : index + call.covers + 1]))
    last_use = {buffer: index for index, used in enumerate(uses) for buffer in used}
    free: defaultdict[int, list[np.ndarray]] = defaultdict(list)
    for index, used in enumerate(uses):
        buffers = dict.fromkeys(used)
        for buffer in buffers:
            if not hasattr(buffer, "memory"):
                buffer.memory = free[buffer.size].pop() if free[buffer.size] else reserve(buffer.size)
        for buffer in buffers:
            if last_use[buffer] == index and not buffer.kept:
                free[buffer.size].append(buffer.memory)
    return sum(size * len(stretches) for size, stretches in free.items())
