"""Where a weight's bytes come from: a stored tensor, or something made from stored tensors as it is read."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from skerry.checkpoints.checkpoint import StoredTensor
from skerry.formats import F16, F32, FloatFormat, Format, dequantize, row_bytes

_CONVERSION_BYTES = 6  # for each weight
_LONGEST_GAP = 8  # rows that are read and dropped to save a call; a part may have to encode each row that it gives


class Part(Protocol):
    """Nothing is read until `rows` is called, and nothing is kept."""

    @property
    def name(self) -> str:
        """Of the stored tensor, for messages."""

    @property
    def path(self) -> Path: ...

    @property
    def format(self) -> Format: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def rows(self, first: int, stop: int) -> np.ndarray:
        """Contiguous uint8 [stop - first, row bytes]. Rows are counted through all the leading axes."""


def row_count(part: Part) -> int:
    return math.prod(part.shape[:-1])


def all_floats(part: Part) -> np.ndarray:
    """The whole part as float32, in its own shape."""
    return dequantize(part.format, part.rows(0, row_count(part))).reshape(part.shape)


def bytes_to_read_a_row(part: Part) -> int:
    """The most memory that `rows` takes for each. A derived row also needs its source, and the steps between."""
    stored = row_bytes(part.format, part.shape[-1])
    return stored if isinstance(part, StoredTensor) else 2 * stored + _CONVERSION_BYTES * part.shape[-1]


def gathered(part: Part, picks: np.ndarray) -> np.ndarray:
    """uint8 [picks, row bytes], without touching the rows between them."""
    if isinstance(part, StoredTensor | Derived) and part.gather:
        return part.gather(picks)
    return np.concatenate([np.array(part.rows(row, row + 1)) for row in picks.tolist()])


@dataclass(frozen=True, eq=False)
class Derived:
    name: str
    path: Path
    format: Format
    shape: tuple[int, ...]
    read: Callable[[int, int], np.ndarray] = field(repr=False)
    gather: Callable[[np.ndarray], np.ndarray] | None = field(default=None, repr=False)  # faster than row by row
    taken_from: tuple[Part, np.ndarray | range] | None = field(default=None, repr=False)  # if it is rows of that

    def rows(self, first: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(self.read(first, stop)).view(np.uint8)


def picked_rows(source: Part, picks: np.ndarray) -> Part:
    """The rows of `source` that `picks` numbers, in the shape of `picks`. They stay in their format."""

    def read(first: int, stop: int) -> np.ndarray:
        wanted = picks.ravel()[first:stop]
        ordered = np.sort(wanted)
        runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > _LONGEST_GAP) + 1)
        found = np.concatenate([source.rows(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs])
        picked: np.ndarray = found[np.searchsorted(ordered, wanted)]
        return picked

    shape = (*picks.shape, source.shape[-1])
    return Derived(source.name, source.path, source.format, shape, read, taken_from=(source, picks.ravel()))


def row_run(source: Part, start: int, shape: tuple[int, ...]) -> Part:
    """The rows from `start` on that fill `shape`, without a copy."""
    if isinstance(source, StoredTensor):
        return replace(source, shape=shape, offset=source.offset + start * row_bytes(source.format, source.shape[-1]))

    def read(first: int, stop: int) -> np.ndarray:
        return source.rows(start + first, start + stop)

    rows = range(start, start + math.prod(shape[:-1]))
    return Derived(source.name, source.path, source.format, shape, read, taken_from=(source, rows))


def rows_within(whole: Part, part: Part) -> np.ndarray | None:
    """Which rows of `whole` make up `part`. None if it was made in another way."""
    if part is whole:
        return np.arange(row_count(part))
    if not isinstance(part, Derived) or part.taken_from is None:
        return None
    source, picks = part.taken_from
    rows = rows_within(whole, source)
    return None if rows is None else rows[picks]


def concatenated(parts: Sequence[Part], shape: tuple[int, ...]) -> Part:
    """The rows of parts that have one format, one part after another."""
    starts = [0, *itertools.accumulate(map(row_count, parts))]

    def read(first: int, stop: int) -> np.ndarray:
        spans = zip(parts, starts, starts[1:], strict=False)
        return np.concatenate(
            [part.rows(max(first, a) - a, min(stop, b) - a) for part, a, b in spans if a < stop and b > first]
        )

    return Derived(parts[0].name, parts[0].path, parts[0].format, shape, read)


def picked_from_both(first: Part, second: Part, picks: np.ndarray) -> Part:
    """As `picked`, from two matrices or two biases of one shape and format that are numbered through."""
    both = concatenated((first, second), (2, *first.shape))
    if len(first.shape) > 1:
        return picked_rows(both, picks)
    return computed(both, picks.shape, lambda values: values.ravel()[picks])


def picked(source: Part, picks: np.ndarray) -> Part:
    """The outputs that `picks` numbers: rows of a matrix, or values of its bias."""
    return picked_rows(source, picks) if len(source.shape) > 1 else computed(source, picks.shape, lambda x: x[picks])


@dataclass(frozen=True, eq=False, kw_only=True)
class PickedColumns(Derived):
    source: Part
    picks: np.ndarray = field(repr=False)


def picked_columns(source: Part, picks: np.ndarray) -> Part:
    """The columns of `source` that `picks` numbers. Columns cannot move while they are packed, so they are F32.

    Where that undoes an earlier pick, the result is the part that was picked from, in its own format.
    """
    if isinstance(source, PickedColumns) and np.array_equal(source.picks[picks], np.arange(source.source.shape[-1])):
        return source.source

    def read(first: int, stop: int) -> np.ndarray:
        return dequantize(source.format, source.rows(first, stop)).take(picks, -1)

    shape = (*source.shape[:-1], len(picks))
    return PickedColumns(source.name, source.path, F32, shape, read, source=source, picks=picks)


def transposed(source: Part) -> Part:
    """With its last two axes swapped. Blocks run along rows, so a quantized source becomes F16."""
    *stack, columns, rows = source.shape
    format = source.format if isinstance(source.format, FloatFormat) else F16

    def matrix(index: int) -> np.ndarray:
        stored = source.rows(index * columns, (index + 1) * columns)
        if format is source.format:
            return stored.view(f"u{format.block_bytes}").T
        return dequantize(source.format, stored).astype(np.float16).T

    def read(first: int, stop: int) -> np.ndarray:
        indices = range(first // rows, (stop - 1) // rows + 1)
        return np.concatenate([matrix(i)[max(first - i * rows, 0) : stop - i * rows] for i in indices])

    return Derived(source.name, source.path, format, (*stack, rows, columns), read)


def computed(source: Part, shape: tuple[int, ...], function: Callable[[np.ndarray], np.ndarray]) -> Part:
    """`function` of the whole of `source`, as F32 of the given shape. For small tensors such as norms and biases."""

    def read(first: int, stop: int) -> np.ndarray:
        return function(all_floats(source)).astype(np.float32).reshape(-1, shape[-1])[first:stop]

    return Derived(source.name, source.path, F32, shape, read)
