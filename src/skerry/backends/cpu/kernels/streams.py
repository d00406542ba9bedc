"""Reading and writing residual streams. One item is one token, and `width` is that of one stream."""

from skerry.backends.cpu.kernels.loops import dot, vectors
from skerry.backends.cpu.kernels.pointwise import sigmoid
from skerry.backends.cpu.vector import Kernel, Pointer, Record, Value, f32, fma, maximum, real, sqrt, strided, where
from skerry.ops.streams import LEAST_AGREEMENT


class Streams(Record):
    x = strided(f32)
    gates = strided(f32)
    other = strided(f32)
    output = strided(f32)
    scale = real()

    def rows(self, token: Value) -> list[Pointer]:
        """Of x, the gates, the other operand and the output."""
        return [rows[token] for rows in (self.x, self.gates, self.other, self.output)]


def spread(k: Kernel, width: int, streams: int, gated: bool, adds: bool) -> None:
    stage = Streams(k.pointer())
    x, gates, onto, output = stage.rows(k.integer())
    with k.loop(streams) as stream:
        factor, first = sigmoid(gates[stream]) * stage.scale if gated else stage.scale, stream * width
        for offset, lanes in vectors(k, width):
            value = (x + offset).load(lanes)
            total = fma(value, factor, (onto + first + offset).load(lanes)) if adds else value * factor
            (output + first + offset).store(total)


def merge(k: Kernel, width: int, streams: int) -> None:
    x, gates, _, output = Streams(k.pointer()).rows(k.integer())
    for offset, lanes in vectors(k, width):
        total = k.variable(f32[lanes])
        with k.loop(0, streams * width, width) as first:
            factors = sigmoid((gates + first + offset).load(lanes))
            total.value = fma((x + first + offset).load(lanes), factors, total.value)
        (output + offset).store(total.value / streams)


def agreement(k: Kernel, width: int, streams: int) -> None:
    x, _, other, output = Streams(k.pointer()).rows(k.integer())
    with k.loop(streams) as stream:
        product = dot(k, x + stream * width, other + stream * width, width) * width**-0.5
        root = sqrt(maximum(LEAST_AGREEMENT, abs(product)))
        (output + stream).store(where(product > 0, root, where(product < 0, -root, product)))
