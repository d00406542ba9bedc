"""The time and memory that one rendering of a template has used."""

import time
from collections.abc import Iterable, Iterator, MappingView
from sys import getrefcount, getsizeof
from types import BuiltinMethodType, NoneType
from typing import Any, NoReturn, TypeVar

from jinja2 import Undefined
from jinja2.utils import Cycler, Joiner, Namespace

from skerry.errors import SkerryError

# Of the thread's processor time. Some real templates go through all the messages for each one.
LEAST_SECONDS, SECONDS_A_MESSAGE, MOST_SECONDS = 3.0, 0.01, 20.0
MAX_CHARACTERS = 2**24  # of the prompt, and of any value made on the way
MAX_BYTES = 2**27  # of all the values that are alive at once
MAX_DEPTH = 256  # Python hashes nested tuples on the C stack, with no check
MAX_INTEGER_BITS = 2**14
ITEM = 16  # the characters that a list's or mapping's item counts for, beside its own text

_ENTRY_BYTES = 100  # what it takes to track a value
_CONTAINERS = (dict, list, tuple, set, range, MappingView)
_LIST_ITERATOR: type = type(iter([]))
_PRINTED_BRIEFLY = (float, NoneType, Undefined, Namespace, Cycler, Joiner, BuiltinMethodType, _LIST_ITERATOR)

Value = TypeVar("Value")


def refuse(fault: str) -> NoReturn:
    raise SkerryError(f"The model's chat template {fault}. Use --raw to give the model a prompt without it.")


def check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        refuse(f"would make more than {MAX_CHARACTERS:,} characters from these messages")


def check_data(value: Any) -> None:
    """A macro or a loop that was stored would keep memory alive where the budget cannot see it."""
    if not isinstance(value, (str, int, *_CONTAINERS, *_PRINTED_BRIEFLY)):
        raise TypeError(f"a {type(value).__name__} cannot be stored, printed or filtered")


class Budget:
    """It holds each value that the template makes, and lets go of those that nothing else still holds.

    A plain total would not do: real templates build a long prompt by adding to it again and again.
    """

    def __init__(self, messages: int) -> None:
        self._seconds = min(MOST_SECONDS, LEAST_SECONDS + SECONDS_A_MESSAGE * messages)
        self._clock_deadline = time.monotonic() + self._seconds
        self._processor_deadline = time.thread_time() + self._seconds
        self._values: dict[int, Any] = {}  # by id, oldest first
        self._shapes: dict[int, tuple[int, int]] = {}  # the size and depth of the containers among them
        self._bytes = self._fixed_bytes = 0
        self._next_sweep = 2**22

    def tick(self, value: Any = None) -> Any:
        """Checks the time. The processor's is slow to read, and cannot run out before the clock's."""
        if time.monotonic() > self._clock_deadline:
            left = self._processor_deadline - time.thread_time()
            if left <= 0:
                refuse(f"ran for more than {self._seconds:.2g} seconds")
            self._clock_deadline = time.monotonic() + left
        return value

    def keep(self, value: Value) -> Value:
        """Counts a value's own memory for as long as it lives."""
        self.tick()
        if id(value) not in self._values:
            if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
                refuse(f"makes an integer of more than {MAX_INTEGER_BITS:,} bits")
            self._values[id(value)] = value
            self._bytes += getsizeof(value) + _ENTRY_BYTES
            if self._bytes > self._next_sweep:
                self._sweep()
        return value

    def keep_each(self, items: Iterable[Value]) -> Iterator[Value]:
        return map(self.keep, items)

    def charge(self, count: int) -> None:
        """Counts bytes until the rendering ends."""
        self._fixed_bytes += count
        self._bytes += count
        if self._bytes > self._next_sweep:
            self._sweep()

    def release(self) -> None:
        self._values.clear()

    def size(self, value: Any) -> int:
        """Roughly how long a value is when printed. A part that is shared counts each time."""
        return len(value) if isinstance(value, str) else self._shape(value)[0]

    def is_measured(self, container: object) -> bool:
        return id(container) in self._shapes

    def keep_joined(self, joined: Value, *parts: Any) -> Value:
        """Keeps a list that has the items of `parts`, without going through them again."""
        sizes, depths = zip(*map(self._shape, parts), strict=True)
        check_size(sum(sizes))
        self._shapes[id(self.keep(joined))] = sum(sizes), max(depths)
        return joined

    def _shape(self, value: Any) -> tuple[int, int]:
        if isinstance(value, str):
            return len(value), 0
        if isinstance(value, int):
            return 1 + value.bit_length() // 3, 0
        if not isinstance(value, _CONTAINERS):
            check_data(value)
            return ITEM, 0
        if id(value) not in self._shapes:
            size, depth = ITEM * len(value), 0
            for item in (*value, *value.values()) if isinstance(value, dict) else value:  # type: ignore[union-attr]
                check_size(size)
                item_size, item_depth = self._shape(self.keep(item))
                size, depth = size + item_size, max(depth, item_depth)
            check_size(size)
            if depth >= MAX_DEPTH:
                refuse(f"was given or made a value that is nested more than {MAX_DEPTH} deep")
            self._shapes[id(self.keep(value))] = size, depth + 1
        return self._shapes[id(value)]

    def _sweep(self) -> None:
        values = self._values
        values[0] = object()
        unused = getrefcount(values[0])  # what the count is for a value that is only here
        self._bytes = self._fixed_bytes
        for key in reversed(list(values)):  # a container goes first, which frees its items
            if getrefcount(values[key]) > unused:
                self._bytes += getsizeof(values[key]) + _ENTRY_BYTES
            else:
                del values[key]
                self._shapes.pop(key, None)
        if self._bytes > MAX_BYTES:
            refuse(f"would hold more than {MAX_BYTES >> 20} MiB for these messages")
        self._next_sweep = 2**22 + self._bytes * 3 // 2
