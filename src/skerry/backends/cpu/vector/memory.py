"""Pointers, variables and argument records. Nothing here checks a bound; callers do that before a kernel runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from llvmlite import ir

from skerry.backends.cpu.vector.types import Type, f32, i32, i64, u8
from skerry.backends.cpu.vector.values import Operand, Value, concatenate

if TYPE_CHECKING:
    from skerry.backends.cpu.vector.kernel import Kernel

LINE_BYTES = 64  # of the processor's caches
Loaded = TypeVar("Loaded")


class Pointer:
    """Arithmetic and indices count elements, as in C. No alignment is assumed."""

    def __init__(self, k: Kernel, element: Type, llvm: Any) -> None:
        self.k, self.element, self.llvm = k, element, llvm

    @classmethod
    def at(cls, address: Value, element: Type) -> Pointer:
        return cls(address.k, element, address.k.builder.inttoptr(address.llvm, ir.PointerType()))

    @property
    def address(self) -> Value:
        return Value(self.k, i64, self.k.builder.ptrtoint(self.llvm, i64.llvm))

    def cast(self, element: Type) -> Pointer:
        return Pointer(self.k, element, self.llvm)

    def __add__(self, offset: Value | int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = i64.llvm(offset) if isinstance(offset, int) else offset.to(i64).llvm
        return Pointer(self.k, self.element, self.k.builder.gep(self.llvm, [index], source_etype=self.element.llvm))

    def load(self, lanes: int = 1) -> Value:
        type = self.element[lanes * self.element.lanes]
        return Value(self.k, type, self.k.builder.load(self.llvm, typ=type.llvm, align=1))

    def gather(self, indices: Value) -> Value:
        """The element at each lane's index. By plain loads, which measure faster than gather instructions."""
        return concatenate([self[indices[lane]] for lane in range(indices.lanes)])

    def store(self, value: Operand) -> None:
        value = value if isinstance(value, Value) else self.k.constant(self.element, value)
        if value.type[1] != self.element[1]:
            raise TypeError(f"cannot store {value.type} through a pointer to {self.element}")
        self.k.builder.store(value.llvm, self.llvm, align=1)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        (self + index).store(value)

    def prefetch(self, locality: int = 3, write: bool = False) -> None:
        """Never faults. Locality runs from 0 (used once) to 3 (into the nearest cache)."""
        hints = (self.k.constant(i32, number) for number in (write, locality, 1))
        self.k.intrinsic("llvm.prefetch.p0", i32, self, *hints, void=True)

    def acquire(self) -> Value:
        """An atomic load that sees all that came before the matching `release`."""
        load = self.k.builder.load_atomic(self.llvm, "acquire", self.element.size, typ=self.element.llvm)
        return Value(self.k, self.element, load)

    def release(self, value: Value) -> None:
        store = ir.instructions.StoreAtomicInstr(
            self.k.builder.block, value.llvm, self.llvm, "release", value.type.size
        )
        self.k.builder._insert(store)  # IRBuilder.store_atomic does not take opaque pointers

    def fetch_add(self, amount: Value) -> Value:
        return Value(self.k, self.element, self.k.builder.atomic_rmw("add", self.llvm, amount.llvm, "acq_rel"))

    def compare_and_swap(self, expected: Value, new: Value) -> Value:
        """Returns what was there; the swap took place if that equals `expected`."""
        result = self.k.builder.cmpxchg(self.llvm, expected.llvm, new.llvm, "acq_rel", "acquire")
        return Value(self.k, self.element, self.k.builder.extract_value(result, 0))


class Variable:
    """A value that a loop or a branch changes. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._slot = initial.k.scratch(initial.type, 1)
        self._slot.store(initial)

    @property
    def value(self) -> Value:
        return self._slot.load()

    @value.setter
    def value(self, value: Operand) -> None:
        self._slot.store(value)


@dataclass(frozen=True)
class Strided:
    """Rows that lie `stride` bytes apart. Indexing gives a pointer to one."""

    start: Pointer
    stride: Value

    def __getitem__(self, row: Value) -> Pointer:
        return (self.start.cast(u8) + row.to(i64) * self.stride).cast(self.start.element)


class Slot(Generic[Loaded]):
    """Eight bytes of a `Record` for each of `suffixes`, which follow the attribute's name."""

    def __init__(
        self, read: Callable[[Pointer], Loaded], write: Callable[[Any], int], suffixes: tuple[str, ...] = ("",)
    ) -> None:
        self._read, self._write, self._suffixes = read, write, suffixes

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self._index = len(owner.names)
        owner.names += tuple(name + suffix for suffix in self._suffixes)
        owner.writers += (self._write,) * len(self._suffixes)

    def __get__(self, record: Record, owner: type[Record]) -> Loaded:
        return self._read(record.pointer + self._index)


def integer() -> Slot[Value]:
    return Slot(Pointer.load, as_word)


def real() -> Slot[Value]:
    return Slot(lambda slot: slot.cast(f32).load(), lambda number: int(np.float32(number).view(np.int32)))


def address(element: Type = u8) -> Slot[Pointer]:
    return Slot(lambda slot: Pointer.at(slot.load(), element), as_word)


def strided(element: Type) -> Slot[Strided]:
    """An address, and a second slot named `…_stride`."""
    return Slot(lambda slot: Strided(Pointer.at(slot[0], element), slot[1]), as_word, ("", "_stride"))


class Record:
    """A struct that Python writes and kernels read. Its slots are `integer`, `real`, `address` and `strided`."""

    names: ClassVar[tuple[str, ...]] = ()
    writers: ClassVar[tuple[Callable[[Any], int], ...]] = ()

    def __init__(self, pointer: Pointer) -> None:
        self.pointer = pointer.cast(i64)

    def __getitem__(self, index: Value | int) -> Self:
        """A neighbour in an array of records."""
        return type(self)(self.pointer + index * len(self.names))

    def slot(self, name: str) -> Pointer:
        return self.pointer + self.names.index(name)

    def write(self, **slots: Value) -> None:
        for name, value in slots.items():
            self.slot(name).store(value)

    @classmethod
    def pack(cls, **slots: float | np.ndarray) -> np.ndarray:
        """The record as int64. Slots left out are 0. An array stands for its address: keep it alive."""
        packed = np.zeros(len(cls.names), np.int64)
        for name, value in slots.items():
            index = cls.names.index(name)
            packed[index] = cls.writers[index](value)
        return packed


def as_word(argument: int | np.ndarray) -> int:
    return int(argument.ctypes.data if isinstance(argument, np.ndarray) else argument)
