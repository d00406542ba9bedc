"""A row of logits as probabilities, and how far another row is from it."""

import numpy as np


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted: np.ndarray = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


class Prediction:
    """A reference's log probabilities for one token, to compare others with. Sums have the precision of its type."""

    def __init__(self, logarithms: np.ndarray) -> None:
        self._probabilities, self._likeliest = np.exp(logarithms), logarithms.argmax()
        self._entropy = self._cross_entropy(logarithms)

    def divergence(self, logarithms: np.ndarray) -> float:
        """KL(reference ‖ other), in nats."""
        return max(self._cross_entropy(logarithms) - self._entropy, 0.0)

    def agrees(self, logarithms: np.ndarray) -> bool:
        return bool(logarithms.argmax() == self._likeliest)

    def _cross_entropy(self, logarithms: np.ndarray) -> float:
        return -float(self._probabilities @ logarithms)
