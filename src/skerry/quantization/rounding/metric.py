"""What an error in a matrix costs, given the second moment of its inputs."""

import threading
from functools import cached_property

import numpy as np

from skerry.quantization.rounding.factor import Factor, Nesting, factorize, panel_slices, tiled

# Other text has other moments, so each column's own is raised: by a share of the median column's, and by a share of
# the geometric mean of the two. A share of the mean, or of itself, would let one huge channel flatten the rest.
_FLAT_DAMPING = 0.01
_OWN_DAMPING = 0.15
_RANGE = 1e-12  # below the largest column's, in which products stay clear of float32's subnormals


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
        finite = np.isfinite(moment).all()
        self.unit = float(own.max()) if finite else 0.0  # what an importance of 1 stands for
        self.importance = _damped(own / self.unit) if self.unit else np.ones(len(own), np.float32)
        # Column k of this says how far k's best value moves with the error of each column.
        self.couplings: np.ndarray | None = None
        if moment.ndim == 2 and self.unit > 1e-20:
            self.couplings = moment * (1 / self.unit / self.importance)
            np.fill_diagonal(self.couplings, 1)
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


def _damped(own: np.ndarray) -> np.ndarray:
    typical = max(float(np.median(own[own > 0])), _RANGE)
    damped: np.ndarray = own + _FLAT_DAMPING * typical + _OWN_DAMPING * np.sqrt(own * typical)
    return damped.astype(np.float32)
