"""The running state of an online softmax, and how two states merge. Scores are logarithms to base 2."""

from skerry.backends.cpu.kernels.loops import vectors
from skerry.backends.cpu.kernels.tiles import round_up
from skerry.backends.cpu.vector import Kernel, Pointer, Value, exp2, f32, fma, maximum

LOWEST = -1e30  # stands for the maximum of no scores; unlike -inf it can be subtracted from itself


def state_floats(rows: int, value_size: int) -> int:
    """A row's state is its weighted sum of values, a vector of partial denominators, and its largest score."""
    return rows * (round_up(value_size, 16) + 32)


class Softmax:
    def __init__(self, states: Pointer, row: Value | int, value_size: int) -> None:
        self.sums = states + row * state_floats(1, value_size)
        self.denominators = self.sums + round_up(value_size, 16)
        self.largest = self.denominators + 16


def clear(k: Kernel, states: Pointer, rows: Value, value_size: int) -> None:
    with k.loop(rows) as row:
        softmax = Softmax(states, row, value_size)
        softmax.sums.store(k.constant(f32[round_up(value_size, 16) + 16], 0))
        softmax.largest.store(LOWEST)


def merge(k: Kernel, merged: Pointer, states: Pointer, rows: Value, value_size: int) -> None:
    with k.loop(rows) as row:
        into, other = Softmax(merged, row, value_size), Softmax(states, row, value_size)
        largest = maximum(into.largest[0], other.largest[0])
        kept, added = exp2(into.largest[0] - largest), exp2(other.largest[0] - largest)
        into.largest[0] = largest
        for offset, lanes in vectors(k, round_up(value_size, 16) + 16):  # the denominators too
            place = into.sums + offset
            place.store(fma((other.sums + offset).load(lanes), added, place.load(lanes) * kept))
