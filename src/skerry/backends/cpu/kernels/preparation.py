"""Encodes a product's input where that depends on the matrix: in its column order, or with its W8A8 rounding."""

from dataclasses import dataclass

import numpy as np

from skerry.backends.cpu.kernels.activations import Encoding, TokenBytes
from skerry.backends.cpu.kernels.loops import blocks, padded, vectors
from skerry.backends.cpu.kernels.matmul import Group
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Record,
    Value,
    address,
    f32,
    i32,
    integer,
    maximum,
    minimum,
    real,
    rint,
    strided,
    u8,
    where,
)

ITEMS_PER_GROUP = 4
_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Preparation:
    width: int
    places: int | None  # in each column order, if columns move
    encoding: Encoding | TokenBytes


class MatrixInput(Record):
    wanted = integer()  # 0 for an expert that reads another encoding
    order = address(i32)  # as `column_order` gives it
    scale = real()  # 0 if each token sets its own
    zero = real()
    symmetric = integer()


class Prepare(Record):
    groups = address()
    matrices = address()  # one for each expert
    source = strided(f32)
    source_rows = address(i32)  # for each target row
    target = strided(u8)


def prepare(k: Kernel, preparation: Preparation) -> None:
    """The items of a group take its tokens in turn."""
    stage, item, encoding = Prepare(k.pointer()), k.integer(), preparation.encoding
    group = Group(stage.groups)[item // ITEMS_PER_GROUP]
    matrix = MatrixInput(stage.matrices)[group.expert]
    with k.when(matrix.wanted.differs(0)), k.loop(item % ITEMS_PER_GROUP, group.count, ITEMS_PER_GROUP) as token:
        row, order = group.first + token, matrix.order
        source = stage.source[stage.source_rows[row]]
        target = stage.target[row]

        def read(place: Value | int, lanes: int) -> Value:
            if preparation.places is None:
                return (source + place).load(lanes)
            columns = (order + place).load(lanes)
            return where(columns < 0, 0.0, source.gather(maximum(columns, 0)))

        rounding = _rounding(k, matrix, source, preparation.width) if isinstance(encoding, TokenBytes) else ()
        for block, values in blocks(k, preparation.places or preparation.width, encoding.block, read):
            encoding.write(k, values, target + block * encoding.size, *rounding)


def _rounding(k: Kernel, matrix: MatrixInput, source: Pointer, width: int) -> tuple[Value, ...]:
    """The token's scale and zero, as `InputRounding` defines them."""
    lows, highs, spoilt = (k.variable(f32[k.isa.lanes]) for _ in range(3))
    for offset, lanes in vectors(k, width):
        x = padded((source + offset).load(lanes), k.isa.lanes)
        lows.value, highs.value = minimum(x, lows.value), maximum(x, highs.value)
        spoilt.value = where(x.equals(x), spoilt.value, x)
    low, high, symmetric = lows.value.min(), highs.value.max(), matrix.symmetric.differs(0)
    scale = maximum(where(symmetric, maximum(-low, high) / 127.5, (high - low) / 255), _TINY)
    zero, static = where(symmetric, 0.0, rint(-128 - low / scale)), matrix.scale > 0
    return where(static, matrix.scale, scale) + spoilt.value.sum(), where(static, matrix.zero, zero)
