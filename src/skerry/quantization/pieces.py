"""Weights cut into pieces that threads encode a little ahead of the writer, so that memory stays bounded."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np

from skerry.errors import SkerryError
from skerry.formats import Format
from skerry.quantization.encoder import Encoder, UnstorableError
from skerry.weights import Part, Weight, row_count

_VALUES_IN_FLIGHT = 6 << 20  # each takes about 12 bytes at the worst
_PIECES_PER_THREAD = 2


@dataclass(frozen=True)
class Piece:
    """Some rows of a weight."""

    weight: Weight
    part: Part
    rows: range  # counted through all of the part's matrices
    encoder: Encoder

    @property
    def size(self) -> int:
        return len(self.rows) * self.part.shape[-1]

    def encode(self) -> np.ndarray:
        try:
            return self.encoder(self.part.rows(self.rows.start, self.rows.stop))
        except UnstorableError as error:
            raise SkerryError(f"The tensor {self.part.name} in {self.part.path} {error}") from None


def cut(weight: Weight, target: Format, threads: int) -> Iterator[Piece]:
    encoders = {format: Encoder(format, target) for format in {part.format for part in weight.parts}}
    step = max(1, _VALUES_IN_FLIGHT // (_PIECES_PER_THREAD * threads * weight.shape[-1]))
    for part in weight.parts:
        rows = range(row_count(part))
        for first in rows[::step]:
            yield Piece(weight, part, rows[first : first + step], encoders[part.format])


class EncodedWeights:
    """Hands out each weight's bytes. Weights must be taken in the order of the pieces."""

    def __init__(self, pieces: Iterable[Piece], pool: Executor, threads: int, advance: Callable[[int], None]) -> None:
        self._started = ((piece, pool.submit(piece.encode)) for piece in pieces)
        self._ahead: deque[tuple[Piece, Future[np.ndarray]]] = deque()
        self._depth, self._advance = _PIECES_PER_THREAD * threads, advance

    def take(self, weight: Weight) -> Iterator[np.ndarray]:
        while True:
            self._ahead.extend(itertools.islice(self._started, self._depth - len(self._ahead)))
            if not self._ahead or self._ahead[0][0].weight is not weight:
                return
            piece, encoded = self._ahead.popleft()
            yield encoded.result()
            self._advance(piece.size)
