"""What an error in a matrix costs, given the second moment of its inputs."""

import numpy as np


class Metric:
    """Made from float32 [columns, columns], or from the diagonal alone. Matrices with one input share it."""

    def __init__(self, moment: np.ndarray) -> None:
        self._moment = np.asarray(moment, np.float32)

    def error(self, difference: np.ndarray) -> float:
        """tr(E H Eᵀ) for E of [rows, columns]."""
        weighted = difference * self._moment if self._moment.ndim == 1 else difference @ self._moment
        return float((weighted * difference).sum(dtype=np.float64))
