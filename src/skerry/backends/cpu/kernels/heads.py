"""What is done to one head's channels: norm, rotary encoding and dot products."""

from skerry.backends.cpu.kernels.rows import inverse_rms, padded, vectors
from skerry.backends.cpu.vector import Kernel, Pointer, Value, f32, fma, from_half


def copy_normed(k: Kernel, source: Pointer, target: Pointer, size: int, norm: tuple[Pointer, Value] | None) -> None:
    factors = norm and (inverse_rms(k, source, size, norm[1]), norm[0])
    for channel, lanes in vectors(k, size):
        x = (source + channel).load(lanes)
        (target + channel).store(x * factors[0] * (factors[1] + channel).load(lanes) if factors else x)


def widen(k: Kernel, halves: Pointer, target: Pointer, size: int) -> None:
    for channel, lanes in vectors(k, size):
        (target + channel).store(from_half((halves + channel).load(lanes)))


def dot(k: Kernel, left: Pointer, right: Pointer, size: int) -> Value:
    total = k.variable(f32[k.isa.lanes])
    for channel, lanes in vectors(k, size):
        x, y = (padded((side + channel).load(lanes), k.isa.lanes) for side in (left, right))
        total.value = fma(x, y, total.value)
    return total.value.sum()


def load_pairs(head: Pointer, pair: Value | int, lanes: int, pairs: int, interleaved: bool) -> tuple[Value, Value]:
    if interleaved:
        both = (head + pair * 2).load(2 * lanes)
        return both[0::2], both[1::2]
    return (head + pair).load(lanes), (head + pairs + pair).load(lanes)


def interleave(x: Value, y: Value) -> Value:
    return x.take([i // 2 + i % 2 * x.lanes for i in range(2 * x.lanes)], y)


def rotate(k: Kernel, head: Pointer, turns: Pointer, pairs: int, interleaved: bool) -> None:
    for pair, lanes in vectors(k, pairs):
        cosine, sine = (turns + pair).load(lanes), (turns + pairs + pair).load(lanes)
        x, y = load_pairs(head, pair, lanes, pairs, interleaved)
        x, y = fma(x, cosine, -(y * sine)), fma(y, cosine, x * sine)
        if interleaved:
            (head + pair * 2).store(interleave(x, y))
        else:
            (head + pair).store(x)
            (head + pairs + pair).store(y)
