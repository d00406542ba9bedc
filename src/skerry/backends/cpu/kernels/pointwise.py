"""Small operations on one token's channels that fuse with nothing else."""

from typing import Literal

from skerry.backends.cpu.kernels.loops import copy, copy_normed, vectors
from skerry.backends.cpu.vector import Kernel, Pointer, Record, Value, address, exp, f32, real, strided


class Pointwise(Record):
    x = strided(f32)
    output = strided(f32)
    gates = strided(f32)
    gain = address(f32)
    epsilon = real()

    def rows(self, token: Value) -> tuple[Pointer, Pointer]:
        return self.x[token], self.output[token]


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(-x) + 1.0)


def silu(x: Value) -> Value:
    return x / (exp(-x) + 1.0)


def gate(k: Kernel, width: int, gates: int, function: Literal["sigmoid", "silu"]) -> None:
    """One item is one token, here and below."""
    stage, token = Pointwise(k.pointer()), k.integer()
    (x, output), own = stage.rows(token), stage.gates[token]
    apply = sigmoid if function == "sigmoid" else silu
    if gates == width:
        for offset, lanes in vectors(k, width):
            (output + offset).store((x + offset).load(lanes) * apply((own + offset).load(lanes)))
        return
    with k.loop(gates) as index:
        factor, first = apply(own[index]), index * (width // gates)
        for offset, lanes in vectors(k, width // gates):
            (output + first + offset).store((x + first + offset).load(lanes) * factor)


def grouped_norm(k: Kernel, width: int, group: int, gains: int) -> None:
    stage = Pointwise(k.pointer())
    x, output = stage.rows(k.integer())
    with k.loop(0, width, group) as first:
        copy_normed(k, x + first, output + first, group, (stage.gain + first % gains, stage.epsilon))


def pick_channels(k: Kernel, first: int, count: int, period: int, runs: int) -> None:
    x, output = Pointwise(k.pointer()).rows(k.integer())
    with k.loop(runs) as run:
        copy(k, x + run * period + first, output + run * count, count)
