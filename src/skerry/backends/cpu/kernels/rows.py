"""Everything between two products in one pass over a token: sum experts, add the residual, norm, and encode."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from skerry.backends.cpu.kernels.activations import Encoding
from skerry.backends.cpu.vector import Kernel, Pointer, Record, Value, address, f32, fma, i32, i64, integer, real, sqrt


@dataclass(frozen=True)
class RowSteps:
    width: int
    mixed: int  # source rows in each token's weighted sum, or 0 to take one row as it is
    residual: bool
    norm: bool
    encodings: tuple[Encoding, ...]

    @property
    def sums(self) -> bool:
        return bool(self.mixed or self.residual)


class Target(Record):
    rows = address()
    rows_stride = integer()


class Rows(Record):
    """Strides are in bytes."""

    source = address()
    source_stride = integer()
    source_rows = address(i32)  # one for each token, or `mixed`
    mix_weights = address()
    mix_weights_stride = integer()
    residual = address()
    residual_stride = integer()
    source_scale = real()  # applies where there is a residual
    sum = address()
    sum_stride = integer()
    norm_weight = address(f32)
    epsilon = real()
    targets = address()  # one for each encoding


def vectors(k: Kernel, width: int) -> Iterator[tuple[Value | int, int]]:
    """Generate a body for each (offset, lanes) that covers `width`: a loop of whole vectors, then the remainder."""
    whole = width - width % k.isa.lanes
    if whole:
        with k.loop(0, whole, k.isa.lanes) as offset:
            yield offset, k.isa.lanes
    if width > whole:
        yield whole, width - whole


def padded(x: Value, lanes: int) -> Value:
    return x if x.lanes == lanes else x.take([min(i, x.lanes) for i in range(lanes)], x.k.constant(x.type, 0))


def inverse_rms(k: Kernel, row: Pointer, width: int, epsilon: Value) -> Value:
    squares = k.variable(f32[k.isa.lanes])
    for offset, lanes in vectors(k, width):
        x = padded((row + offset).load(lanes), k.isa.lanes)
        squares.value = fma(x, x, squares.value)
    return 1.0 / sqrt(squares.value.sum() / width + epsilon)


def rows(k: Kernel, steps: RowSteps) -> None:
    """One item is one token."""
    stage, token = Rows(k.pointer()), k.integer()
    count = max(steps.mixed, 1)
    sources = [
        (stage.source + stage.source_rows[token * count + i].to(i64) * stage.source_stride).cast(f32)
        for i in range(count)
    ]
    row = _sum(k, stage, steps, token, sources) if steps.sums else sources[0]
    norm = (inverse_rms(k, row, steps.width, stage.epsilon), stage.norm_weight) if steps.norm else None

    def read(column: Value | int, lanes: int) -> Value:
        x = (row + column).load(lanes)
        return x * norm[0] * (norm[1] + column).load(lanes) if norm else x

    for index, encoding in enumerate(steps.encodings):
        target = Target(stage.targets)[index]
        start = target.rows + token * target.rows_stride
        for block, values in blocks(k, steps.width, encoding.block, read):
            encoding.write(k, values, start + block * encoding.size)


def blocks(
    k: Kernel, width: int, size: int, read: Callable[[Value | int, int], Value]
) -> Iterator[tuple[Value | int, list[Value]]]:
    """Generate a body for each block's index and vectors, which `read(column, lanes)` gives. Zeros fill the last."""

    def block(first: Value | int, available: int) -> list[Value]:
        lanes, zeros = k.isa.lanes, k.constant(f32[k.isa.lanes], 0)
        return [
            padded(read(first + offset, min(lanes, available - offset)), lanes) if offset < available else zeros
            for offset in range(0, size, lanes)
        ]

    whole, rest = divmod(width, size)
    with k.loop(whole) as index:
        yield index, block(index * size, size)
    if rest:
        yield whole, block(whole * size, rest)


def _sum(k: Kernel, stage: Rows, steps: RowSteps, token: Value, sources: list[Pointer]) -> Pointer:
    total, scale = (stage.sum + token * stage.sum_stride).cast(f32), stage.source_scale
    residual = (stage.residual + token * stage.residual_stride).cast(f32)
    weights = [(stage.mix_weights + token * stage.mix_weights_stride).cast(f32)[i] for i in range(steps.mixed)]
    for offset, lanes in vectors(k, steps.width):
        x = (sources[0] + offset).load(lanes)
        if weights:
            x *= weights[0]
            for source, weight in zip(sources[1:], weights[1:], strict=True):
                x = fma((source + offset).load(lanes), weight, x)
        (total + offset).store(fma(x, scale, (residual + offset).load(lanes)) if steps.residual else x)
    return total
