"""Some of a layer's experts, as a layer of their own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skerry.checkpoints.checkpoint import StoredTensor
from skerry.formats import row_bytes
from skerry.layers.decoder import find
from skerry.layers.rebuilding import with_weights
from skerry.ops import Feedforward
from skerry.weights import Part, Weight
from skerry.weights.parts import Derived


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
    places = (divmod(expert, weight.shape[0] // len(weight.parts)) for expert in experts)
    return tuple(_one_of(weight.parts[part], index, weight.shape[1:]) for part, index in places)


def _one_of(part: Part, index: int, shape: tuple[int, ...]) -> Part:
    start = index * math.prod(shape[:-1])
    if isinstance(part, StoredTensor):
        return replace(part, shape=shape, offset=part.offset + start * row_bytes(part.format, shape[-1]))
    return Derived(part.name, part.path, part.format, shape, lambda first, stop: part.rows(start + first, start + stop))
