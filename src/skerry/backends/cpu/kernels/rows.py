"""Everything between two products in one pass over a token: sum experts, add the residual, norm, and encode."""

from dataclasses import dataclass

from skerry.backends.cpu.kernels.activations import Encoding
from skerry.backends.cpu.kernels.loops import blocks, inverse_rms, vectors
from skerry.backends.cpu.vector import Kernel, Pointer, Record, Value, address, f32, fma, i32, real, strided, u8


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
    rows = strided(u8)


class Rows(Record):
    source = strided(f32)
    source_rows = address(i32)  # one for each token, or `mixed`
    mix_weights = strided(f32)
    residual = strided(f32)
    source_scale = real()  # applies where there is a residual
    sum = strided(f32)
    norm_weight = address(f32)
    epsilon = real()
    targets = address()  # one for each encoding


def rows(k: Kernel, steps: RowSteps) -> None:
    """One item is one token."""
    stage, token = Rows(k.pointer()), k.integer()
    count = max(steps.mixed, 1)
    sources = [stage.source[stage.source_rows[token * count + i]] for i in range(count)]
    row = _sum(k, stage, steps, token, sources) if steps.sums else sources[0]
    norm = (inverse_rms(k, row, steps.width, stage.epsilon), stage.norm_weight) if steps.norm else None

    def read(column: Value | int, lanes: int) -> Value:
        x = (row + column).load(lanes)
        return x * norm[0] * (norm[1] + column).load(lanes) if norm else x

    for index, encoding in enumerate(steps.encodings):
        start = Target(stage.targets)[index].rows[token]
        for block, values in blocks(k, steps.width, encoding.block, read):
            encoding.write(k, values, start + block * encoding.size)


def _sum(k: Kernel, stage: Rows, steps: RowSteps, token: Value, sources: list[Pointer]) -> Pointer:
    total, scale = stage.sum[token], stage.source_scale
    residual = stage.residual[token]
    weights = [stage.mix_weights[token][i] for i in range(steps.mixed)]
    for offset, lanes in vectors(k, steps.width):
        x = (sources[0] + offset).load(lanes)
        if weights:
            x *= weights[0]
            for source, weight in zip(sources[1:], weights[1:], strict=True):
                x = fma((source + offset).load(lanes), weight, x)
        (total + offset).store(fma(x, scale, (residual + offset).load(lanes)) if steps.residual else x)
    return total
