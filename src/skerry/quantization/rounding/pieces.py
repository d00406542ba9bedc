"""Weights cut into pieces, which threads encode a little ahead of a writer so that memory stays bounded."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np

from skerry.formats import Format
from skerry.quantization.rounding.plain import encoded
from skerry.weights import Part, Weight, row_count

_VALUES_IN_FLIGHT = 6 << 20  # each takes about 12 bytes at the worst
_PIECES_PER_THREAD = 2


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
