"""Reading and writing residual streams. One item is one token, and `width` is that of one stream."""

from skerry.backends.cpu.kernels.pointwise import sigmoid
from skerry.backends.cpu.kernels.rows import padded, vectors
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Record,
    Value,
    address,
    f32,
    fma,
    integer,
    maximum,
    real,
    sqrt,
    where,
)
from skerry.ops.streams import LEAST_AGREEMENT


class Streams(Record):
    x = address()
    x_stride = integer()
    gates = address()
    gates_stride = integer()
    other = address()
    other_stride = integer()
    output = address()
    output_stride = integer()
    scale = real()

    def rows(self, token: Value) -> list[Pointer]:
        """Of x, the gates, the other operand and the output."""
        starts = self.x, self.gates, self.other, self.output
        strides = self.x_stride, self.gates_stride, self.other_stride, self.output_stride
        return [(start + token * stride).cast(f32) for start, stride in zip(starts, strides, strict=True)]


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
        sums = k.variable(f32[k.isa.lanes])
        for offset, lanes in vectors(k, width):
            left, right = (padded((row + stream * width + offset).load(lanes), k.isa.lanes) for row in (x, other))
            sums.value = fma(left, right, sums.value)
        product = sums.value.sum() * width**-0.5
        root = sqrt(maximum(LEAST_AGREEMENT, abs(product)))
        (output + stream).store(where(product > 0, root, where(product < 0, -root, product)))
