"""Rotary encoding of one head's channels."""

from skerry.backends.cpu.kernels.loops import vectors
from skerry.backends.cpu.vector import Kernel, Pointer, Value, fma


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
