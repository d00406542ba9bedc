"""What an error in a matrix costs, given the second moment of its inputs."""

import threading
from functools import cached_property

import numpy as np

from skerry.quantization.rounding.factor import Factor, Nesting, factorize, panel_slices, tiled

# Other text has other moments, so each column's own is raised: by a share of the median column's, and by a share of
# the geometric mean of the two. A share of the mean, or of itself, would let one huge channel flatten the rest.
_FLAT_DAMPING = 0.03
_OWN_DAMPING = 0.15
_HUGE = 1000.0  # times the median column's moment
_LEAST_UNIT = 1e-20  # below which the couplings would overflow
_RANGE = 1e-12  # below the largest column's, in which products stay clear of float32's subnormals


def metric_bytes(columns: int) -> int:
    """The memory that a metric takes while it is factored: its couplings, their root, and half as much in panels."""
    return 10 * columns**2


class Metric:
    """Made from the float32 [columns, columns] second moment of a matrix's inputs, or from its diagonal alone.

    Matrices with one input share it, on any threads. Moments that are zero or not finite say nothing, and then all
    columns count alike.
    """

    def __init__(self, moment: np.ndarray) -> None:
        moment = np.asarray(moment, np.float32)
        if moment.shape not in (moment.shape[:1], moment.shape[:1] * 2):
            raise ValueError(f"a second moment is square or a diagonal, and this has the shape {moment.shape}")
        own = np.maximum(moment if moment.ndim == 1 else moment.diagonal(), 0).astype(np.float64)
        self.unit = float(own.max()) if np.isfinite(moment).all() else 0.0  # what an importance of 1 stands for
        own = own / self.unit if self.unit else np.ones_like(own)
        typical = max(float(np.median(own[own > 0])), _RANGE)
        self.importance = (own + _FLAT_DAMPING * typical + _OWN_DAMPING * np.sqrt(own * typical)).astype(np.float32)
        # Column k of this says how far k's best value moves with the error of each column.
        self.couplings: np.ndarray | None = None
        if moment.ndim == 2 and self.unit > _LEAST_UNIT:
            self.couplings = moment * (1 / self.unit / self.importance)
            np.fill_diagonal(self.couplings, 1)
            _loosen_huge(self.couplings, np.sqrt(np.maximum(own / (_HUGE * typical), 1)))
        self._factors: dict[Nesting, Factor] = {}
        self._lock = threading.Lock()

    def factor(self, nesting: Nesting) -> Factor:
        with self._lock:
            if nesting not in self._factors:
                self._factors[nesting] = factorize(self.importance, self.couplings, nesting)
            return self._factors[nesting]

    @cached_property
    def panel_couplings(self) -> list[np.ndarray]:
        """Within each panel, with the columns in their own order."""
        assert self.couplings is not None
        return [tiled(self.couplings[panel, panel]) for panel in panel_slices(len(self.couplings))]


def _loosen_huge(couplings: np.ndarray, excess: np.ndarray) -> None:
    """To make up for a huge channel's error, feedback would rewrite the other weights, and spoil them for any token
    on which it is quiet. So columns are coupled less the more they differ in `excess`. That factor, a hyperbolic
    secant, keeps the moment positive definite."""
    huge, usual = np.flatnonzero(excess > 1), np.flatnonzero(excess == 1)
    ratios = excess[huge, None] / excess
    kept = 2 / (ratios + 1 / ratios)
    couplings[huge] *= kept
    couplings[np.ix_(usual, huge)] *= kept[:, usual].T
