"""Loops over a row of numbers whose width is known when the kernel is generated."""

from collections.abc import Callable, Iterator

from skerry.backends.cpu.vector import Kernel, Pointer, Value, f32, fma, from_half, sqrt


def vectors(k: Kernel, width: int) -> Iterator[tuple[Value | int, int]]:
    """Generate a body for each (offset, lanes) that covers `width`: a loop of whole vectors, then the remainder."""
    whole = width - width % k.isa.lanes
    if whole:
        with k.loop(0, whole, k.isa.lanes) as offset:
            yield offset, k.isa.lanes
    if width > whole:
        yield whole, width - whole


def padded(x: Value, lanes: int, fill: float = 0) -> Value:
    return x if x.lanes == lanes else x.take([min(i, x.lanes) for i in range(lanes)], x.k.constant(x.type, fill))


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


def copy(k: Kernel, source: Pointer, target: Pointer, size: int) -> None:
    for offset, lanes in vectors(k, size):
        (target + offset).store((source + offset).load(lanes))


def fill(k: Kernel, target: Pointer, size: int, number: float) -> None:
    for offset, lanes in vectors(k, size):
        (target + offset).store(k.constant(target.element[lanes], number))


def widen(k: Kernel, halves: Pointer, target: Pointer, size: int) -> None:
    for channel, lanes in vectors(k, size):
        (target + channel).store(from_half((halves + channel).load(lanes)))


def dot(k: Kernel, left: Pointer, right: Pointer, size: int) -> Value:
    total = k.variable(f32[k.isa.lanes])
    for channel, lanes in vectors(k, size):
        x, y = (padded((side + channel).load(lanes), k.isa.lanes) for side in (left, right))
        total.value = fma(x, y, total.value)
    return total.value.sum()


def inverse_rms(k: Kernel, row: Pointer, width: int, epsilon: Value) -> Value:
    return 1.0 / sqrt(dot(k, row, row, width) / width + epsilon)


def copy_normed(k: Kernel, source: Pointer, target: Pointer, size: int, norm: tuple[Pointer, Value] | None) -> None:
    """`norm` is its weights and its epsilon."""
    if norm is None:
        copy(k, source, target, size)
        return
    weights, inverse = norm[0], inverse_rms(k, source, size, norm[1])
    for offset, lanes in vectors(k, size):
        (target + offset).store((source + offset).load(lanes) * inverse * (weights + offset).load(lanes))
