"""Some of a layer's experts, as a layer of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skerry.layers.decoder import find
from skerry.layers.rebuilding import with_weights
from skerry.ops import Feedforward
from skerry.weights import Part, Weight


@dataclass(frozen=True, eq=False)
class Subset:
    feedforward: Feedforward
    numbers: np.ndarray | None = None  # int32: each expert's number among these, or -1. None for an MLP.

    @classmethod
    def of(cls, whole: Feedforward, experts: Sequence[int]) -> "Subset":
        numbers = np.full(whole.gate.weight.shape[0], -1, np.int32)
        numbers[list(experts)] = range(len(experts))
        if len(experts) == len(numbers):
            return cls(whole, numbers)
        fewer = {
            weight: replace(weight, shape=(len(experts), *weight.shape[1:]), parts=_parts(weight, experts))
            for weight in find(whole, Weight)
        }
        return cls(with_weights(whole, fewer), numbers)

    @classmethod
    def without(cls, whole: Feedforward, kept: Sequence[int]) -> "Subset":
        *experts, _, _ = whole.gate.weight.shape
        return cls.of(whole, sorted(set(range(experts[0])) - set(kept))) if experts else cls(whole)


def _parts(weight: Weight, experts: Sequence[int]) -> tuple[Part, ...]:
    return tuple(weight.member(expert, weight.shape[1:]) for expert in experts)
