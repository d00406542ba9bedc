"""Weights cut into pieces that threads encode a little ahead of the writer, so that memory stays bounded."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np

from skerry.checkpoints.checkpoint import StoredTensor
from skerry.errors import SkerryError
from skerry.formats import Format
from skerry.quantization.encoder import Encoder, UnstorableError
from skerry.weights import Weight

_VALUES_IN_FLIGHT = 6 << 20  # each takes about 12 bytes at the worst
_PIECES_PER_THREAD = 2


@dataclass(frozen=True)
class Piece:
    """Some rows of a weight."""

    weight: Weight
    part: StoredTensor
    rows: range  # counted through all of the part's matrices
    order: np.ndarray | None  # for each row of a written matrix, the stored row that it takes
    encoder: Encoder

    @property
    def size(self) -> int:
        return len(self.rows) * self.part.shape[-1]

    def encode(self) -> np.ndarray:
        try:
            return self.encoder(self._read())
        except UnstorableError as error:
            raise SkerryError(f"The tensor {self.part.name} in {self.part.path} {error}") from None

    def _read(self) -> np.ndarray:
        stored = self.part.read()  # a map of its own, so the pages are given back with the piece
        stored = stored.reshape(-1, stored.shape[-1])
        if self.order is None:
            return stored[self.rows.start : self.rows.stop]
        if len(self.weight.shape) == 1:  # a bias, whose elements follow its matrix's rows
            return np.reshape(stored.reshape(len(self.order), -1)[self.order], (1, -1))
        matrix, row = np.divmod(np.arange(self.rows.start, self.rows.stop), len(self.order))
        picked: np.ndarray = stored[matrix * len(self.order) + self.order[row]]
        return picked


def cut(weight: Weight, target: Format, order: np.ndarray | None, threads: int) -> Iterator[Piece]:
    encoder = Encoder(weight.format, target)
    step = max(1, _VALUES_IN_FLIGHT // (_PIECES_PER_THREAD * threads * weight.shape[-1]))
    for part in weight.parts:
        rows = range(math.prod(part.shape[:-1]))
        for first in rows[::step]:
            yield Piece(weight, part, rows[first : first + step], order, encoder)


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
