"""Weights that round as they are read, and pieces that threads make ahead of a writer so that memory stays bounded."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from skerry.errors import SkerryError
from skerry.formats import F16, F32, Format, GroupedFormat, GroupedScheme, InputRounding, dequantize
from skerry.quantization.encoder import Encoder, UnstorableError
from skerry.weights import Part, Weight, row_count

_VALUES_IN_FLIGHT = 6 << 20  # each takes about 12 bytes at the worst
_PIECES_PER_THREAD = 2


def grouped_format(scheme: GroupedScheme, columns: int, input_scale: float | None = None) -> GroupedFormat:
    """For a matrix of this width. Static activations need `input_scale`: the input that one step of int8 stands for."""
    rounding = InputRounding() if scheme.activations else None
    if scheme.activations == "static":
        if input_scale is None:
            raise SkerryError("Static W8A8 scales come from calibration. Quantize with --effort calibrated.")
        step = scheme.scale or F32
        stored = float(dequantize(step, Encoder(F32, step)(np.array([[input_scale]], "f4").view(np.uint8)))[0, 0])
        rounding = InputRounding(static=lambda: (stored or 2.0**-24, 0))  # an input of zeros takes any scale
    scale = scheme.scale or (F32 if scheme.element == "e4m3" else F16)
    group = min(scheme.group or columns, columns)
    return GroupedFormat(scheme.element, columns, group, scale, scheme.zero_points, input_rounding=rounding)


def is_stored_as(weight: Weight, planned: Format | GroupedScheme) -> bool:
    """It is then copied. Static input scales are calibration's, so they are never those that are stored."""
    if isinstance(planned, GroupedScheme):
        return planned.activations != "static" and is_stored_as(weight, grouped_format(planned, weight.shape[-1]))
    return all(part.format == planned for part in weight.parts)


@dataclass(frozen=True, eq=False)
class _Encoded:
    source: Part
    format: Format
    convert: Callable[[np.ndarray], np.ndarray] = field(repr=False)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def path(self) -> Path:
        return self.source.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def rows(self, first: int, stop: int) -> np.ndarray:
        try:
            return self.convert(self.source.rows(first, stop))
        except UnstorableError as error:
            raise SkerryError(f"The tensor {self.name} in {self.path} {error}") from None


def _converter(source: Format, target: Format) -> Callable[[np.ndarray], np.ndarray]:
    if not isinstance(target, GroupedFormat):
        return Encoder(source, target)
    if source == target:
        return lambda rows: rows
    from skerry.quantization.rounding import round_matrix

    floats = Encoder(source, F32)  # which refuses NaN
    return lambda rows: round_matrix(floats(rows).view(np.float32), target, None)


def encoded_part(part: Part, format: Format) -> Part:
    if isinstance(part, _Encoded) and part.format == format:
        return part
    return _Encoded(part, format, _converter(part.format, format))


def encoded(weight: Weight, format: Format | GroupedScheme) -> Weight:
    """The weight in another format. Its rows are checked, and rounded with no calibration, whenever they are read."""
    target = grouped_format(format, weight.shape[-1]) if isinstance(format, GroupedScheme) else format
    return replace(weight, parts=tuple(encoded_part(part, target) for part in weight.parts))


@dataclass(frozen=True)
class Piece:
    """Some rows of a weight, or of whatever else a writer takes in one go."""

    owner: object
    part: Part
    rows: range  # counted through all of the part's matrices

    @property
    def size(self) -> int:
        return len(self.rows) * self.part.shape[-1]

    def encode(self) -> np.ndarray:
        return self.part.rows(self.rows.start, self.rows.stop)


def cut_part(owner: object, part: Part, threads: int) -> Iterator[Piece]:
    rows, step = range(row_count(part)), max(1, _VALUES_IN_FLIGHT // (_PIECES_PER_THREAD * threads * part.shape[-1]))
    return (Piece(owner, part, rows[first : first + step]) for first in rows[::step])


def cut(weight: Weight, target: Format, threads: int) -> Iterator[Piece]:
    return (piece for part in encoded(weight, target).parts for piece in cut_part(weight, part, threads))


class EncodedWeights:
    """Hands out each owner's bytes. Owners must be taken in the order of the pieces."""

    def __init__(self, pieces: Iterable[Piece], pool: Executor, threads: int, advance: Callable[[int], None]) -> None:
        self._started = ((piece, pool.submit(piece.encode)) for piece in pieces)
        self._ahead: deque[tuple[Piece, Future[np.ndarray]]] = deque()
        self._depth, self._advance = _PIECES_PER_THREAD * threads, advance

    def take(self, owner: object) -> Iterator[np.ndarray]:
        while True:
            self._ahead.extend(itertools.islice(self._started, self._depth - len(self._ahead)))
            if not self._ahead or self._ahead[0][0].owner is not owner:
                return
            piece, rows = self._ahead.popleft()
            yield rows.result()
            self._advance(piece.size)
