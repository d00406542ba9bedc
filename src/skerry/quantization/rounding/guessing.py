"""Which of a matrix's columns matter most, guessed from its weights alone.

Training leaves small weights in the columns whose inputs are large, and it is there that an error costs most.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from skerry.formats import Format, bits_per_weight, dequantize
from skerry.weights import Part, Weight

_RUNS, _RUN_ROWS = 4, 32  # the sample, which is spread out because neighbouring rows, such as a head's, are alike
_FEWEST_ROWS = 64  # with fewer, a column's size is mostly chance
_MOST = 300.0  # so that a dead column cannot take over its block
_AMPLE_BITS = 8  # from here on, rounding the activations costs more than rounding the weights


def gains_by_guessing(weight: Weight, format: Format) -> bool:
    """Of attention's matrices only the values' do: the sizes of the others' columns say little of their inputs."""
    telling = weight.role in ("expert", "shared_expert", "mlp") or weight.gguf_name.endswith("attn_v.weight")
    return (
        telling and len(weight.shape) > 1 and weight.shape[-2] >= _FEWEST_ROWS and bits_per_weight(format) < _AMPLE_BITS
    )


@dataclass
class _Guess:
    unread_rows: int
    making: threading.Lock = field(default_factory=threading.Lock)
    is_made: bool = False
    importance: np.ndarray | None = None


class Guesses:
    """One for each of a part's matrices, so that a row's rounding does not depend on which rows are read with it.

    The threads that share a matrix make its guess once, and it is dropped when all the rows have been asked for.
    """

    def __init__(self, part: Part, height: int) -> None:
        self._part, self._height = part, height
        self._partly_read: dict[int, _Guess] = {}
        self._lock = threading.Lock()

    def for_rows(self, first: int, stop: int) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """The stored rows in runs of one matrix, each with that matrix's guess."""
        height, stored = self._height, self._part.rows(first, stop)

        def read(start: int, end: int) -> np.ndarray:
            """Each read of the part maps its file anew, which costs more than a small matrix's guess."""
            is_at_hand = first <= start and end <= stop
            return stored[start - first : end - first] if is_at_hand else self._part.rows(start, end)

        for start, end in itertools.pairwise([first, *range(first - first % height + height, stop, height), stop]):
            yield read(start, end), self._for_run(start // height, end - start, read)

    def _for_run(self, matrix: int, rows: int, read: Callable[[int, int], np.ndarray]) -> np.ndarray | None:
        with self._lock:
            guess = self._partly_read.setdefault(matrix, _Guess(self._height))
            guess.unread_rows -= rows
            if guess.unread_rows <= 0:
                del self._partly_read[matrix]
        with guess.making:
            if not guess.is_made:
                top, last = matrix * self._height, self._height - _RUN_ROWS
                starts = [top + run * last // (_RUNS - 1) for run in range(_RUNS)]
                sample = np.stack([read(start, start + _RUN_ROWS) for start in starts])
                guess.importance, guess.is_made = _importance(self._part.format, sample), True
        return guess.importance


def _importance(format: Format, sample: np.ndarray) -> np.ndarray | None:
    """From stored [runs, rows, row bytes] to float32 [columns], 1 for an ordinary one. None if they say nothing."""
    with np.errstate(all="ignore"):  # the encoder refuses NaN and huge values, and names the tensor
        squares = dequantize(format, sample)
        squares *= squares
        # Each row has its own scales, so each counts alike. Unlike BLAS, einsum sums in one order on any threads.
        sizes = np.einsum("nrc,nr->nc", squares, 1 / np.maximum(squares.sum(-1), 1e-30)).sum(0)
        sizes /= np.partition(sizes, len(sizes) // 2)[len(sizes) // 2]
        return np.clip(sizes**-2, 1, _MOST) if np.isfinite(sizes).all() else None
