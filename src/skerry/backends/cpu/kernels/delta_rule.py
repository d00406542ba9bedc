"""The gated delta rule, token by token for prompts too, so that its result does not depend on the chunks.

The columns of a head's matrix never meet. It is stored as strips of a few vectors of columns, and a strip stays in the
nearest cache while a block of tokens passes over it. A token takes one pass, which updates each row, adds it to the
output, and adds it to what the next token's key recalls: four multiplications for a load and a store.
"""

from dataclasses import dataclass

from skerry.backends.cpu.kernels.loops import copy, fill, inverse_rms, vectors
from skerry.backends.cpu.kernels.pointwise import sigmoid
from skerry.backends.cpu.kernels.scheduling import Workspace
from skerry.backends.cpu.kernels.slots import Recurrent, Run
from skerry.backends.cpu.vector import (
    LINE_BYTES,
    InstructionSet,
    Kernel,
    Pointer,
    Record,
    Value,
    Variable,
    address,
    exp,
    f32,
    fma,
    i64,
    integer,
    maximum,
    minimum,
    real,
    strided,
    where,
)
from skerry.ops.recurrent import UNIT_EPSILON

_BLOCK = 32  # tokens that are prepared together; a draft must fit in one
_FORGOTTEN = -30.0  # a decay whose logarithm is below this counts as zero, which keeps slow subnormals out of the state
_LINE = LINE_BYTES // 4  # floats


@dataclass(frozen=True)
class DeltaShape:
    key_size: int
    value_size: int
    decays_by_row: bool


class Delta(Recurrent):
    queries = strided(f32)
    keys = strided(f32)
    values = strided(f32)
    decays = strided(f32)
    strengths = strided(f32)
    output = strided(f32)
    heads = address()  # a `HeadInputs` for each value head
    decay_bias = address(f32)
    parts = integer()  # items that share one head's strips


class HeadInputs(Record):
    """The channels at which a value head's inputs start, and its rate of decay."""

    query = integer()
    key = integer()
    value = integer()
    rate = real()


def strip_columns(isa: InstructionSet) -> int:
    """Each vector of a strip takes three registers: its correction, its output and its recall."""
    return isa.lanes * isa.registers // 8


class _Prepared:
    """What the passes need of one token. Each field but the last has a number for each row of the matrix."""

    def __init__(self, block: Pointer, token: Value | int, rows: int) -> None:
        self.query = block + token * self.floats(rows)
        self.key, self.decay, self.decayed_key, self.strength = (self.query + rows * i for i in range(1, 5))

    @staticmethod
    def floats(rows: int) -> int:
        return 4 * rows + _LINE


def delta_rule(k: Kernel, shape: DeltaShape) -> None:
    """One item is some of the strips of one value head, for one run. A draft passes over a copy of each strip."""
    stage = Delta(k.pointer())
    part, run = stage.part_and_run(k.integer())
    head, share, columns = part // stage.parts, part % stage.parts, strip_columns(k.isa)
    space = Workspace(k)
    block, spare = space.take(f32, _BLOCK * _Prepared.floats(shape.key_size)), space.take(f32, shape.key_size * columns)
    strips, (whole, rest) = -(-shape.value_size // columns), divmod(shape.value_size, columns)
    progress = k.variable(i64)
    with k.repeat():
        done = progress.value
        k.leave_if(done >= run.count)
        drafted = done >= run.firm
        first, count = run.first + done, minimum(where(drafted, run.count, run.firm) - done, _BLOCK)
        progress.value = done + count
        with k.loop(count) as token:
            _prepare(k, stage, shape, head, first + token, _Prepared(block, token, shape.key_size))
        with k.loop(share * strips // stage.parts, (share + 1) * strips // stage.parts) as index:
            for width, chosen in ((whole and columns, index < whole), (rest, index >= whole)):
                if width:
                    with k.when(chosen):
                        strip = _Strip(stage, shape, run, head, index * columns, width)
                        with k.when((run.position + done).equals(0)):
                            strip.clear()
                        strip.move_if(drafted, spare)
                        strip.advance(block, first, count)


def _prepare(k: Kernel, stage: Delta, shape: DeltaShape, head: Value, token: Value, prepared: _Prepared) -> None:
    size, inputs = shape.key_size, HeadInputs(stage.heads)[head]
    query, key = stage.queries[token] + inputs.query, stage.keys[token] + inputs.key
    epsilon = k.constant(f32, UNIT_EPSILON / size)
    query_scale = inverse_rms(k, query, size, epsilon) * (1 / size)
    key_scale = inverse_rms(k, key, size, epsilon) * size**-0.5
    own = head * size if shape.decays_by_row else head
    decays, bias = stage.decays[token] + own, stage.decay_bias + own
    shared = None if shape.decays_by_row else _decay(decays[0] + bias[0], inputs.rate)
    prepared.strength.store(sigmoid(stage.strengths[token][head]))
    # Rows lie too far apart for the processor to see the pattern.
    upcoming = [stage.queries[token + 4] + inputs.query, stage.keys[token + 4] + inputs.key]
    upcoming.append(stage.decays[token + 4] + own)
    for row, lanes in vectors(k, size):
        for pointer in upcoming if shape.decays_by_row else upcoming[:2]:
            (pointer + row).prefetch()
        if shared is None:
            decay = _decay((decays + row).load(lanes) + (bias + row).load(lanes), inputs.rate)
        else:
            decay = shared.splat(lanes)
        unit_key = (key + row).load(lanes) * key_scale
        (prepared.query + row).store((query + row).load(lanes) * query_scale)
        (prepared.key + row).store(unit_key)
        (prepared.decay + row).store(decay)
        (prepared.decayed_key + row).store(unit_key * decay)


def _decay(x: Value, rate: Value) -> Value:
    logarithm = _softplus(x) * rate
    return where(logarithm < _FORGOTTEN, 0.0, exp(maximum(_FORGOTTEN, logarithm)))


def _softplus(x: Value) -> Value:
    """max(x, 0) + ln(1 + y) for y = exp(-|x|), where ln(1 + y) = 2 atanh(y / (2 + y)) is a quick series."""
    y = exp(-minimum(abs(x), 30.0))
    z = y / (y + 2.0)
    series = x.k.constant(x.type, 2 / 13)
    for power in (11, 9, 7, 5, 3, 1):
        series = fma(series, z * z, 2 / power)
    return fma(series, z, maximum(0.0, x))


class _Strip:
    """[key size, width] of one head's matrix, from `column` on."""

    def __init__(self, stage: Delta, shape: DeltaShape, run: Run, head: Value, column: Value, width: int) -> None:
        self.k, self.stage, self.rows, self.width = head.k, stage, shape.key_size, width
        self.state = stage.state(run) + (head * shape.value_size + column) * self.rows
        self.value_channel = HeadInputs(stage.heads)[head].value + column
        self.output_channel = head * shape.value_size + column
        lanes = self.k.isa.lanes
        self.vectors = [(offset, min(lanes, width - offset)) for offset in range(0, width, lanes)]

    def clear(self) -> None:
        fill(self.k, self.state, self.rows * self.width, 0)

    def move_if(self, condition: Value, spare: Pointer) -> None:
        with self.k.when(condition):
            copy(self.k, self.state, spare, self.rows * self.width)
        self.state = Pointer.at(where(condition, spare.address, self.state.address), f32)

    def advance(self, block: Pointer, first: Value, count: Value) -> None:
        k, recalled = self.k, self._sums()
        with k.loop(self.rows) as row:
            key = _Prepared(block, 0, self.rows).decayed_key[row]
            for total, cells in zip(recalled, self._load(self.state + row * self.width), strict=True):
                total.value = fma(cells, key, total.value)
        with k.loop(count) as token:
            now, following = (_Prepared(block, i, self.rows) for i in (token, minimum(token + 1, count - 1)))
            values = self._load(self.stage.values[first + token] + self.value_channel)
            corrections = [(v - total.value) * now.strength[0] for v, total in zip(values, recalled, strict=True)]
            for offset in range(0, self.width, _LINE):
                (self.stage.values[first + token + 2] + self.value_channel + offset).prefetch()
            # The last token fetches the next strip. While decoding, that is what keeps the memory busy.
            ahead = self.state + where(token.equals(count - 1), self.rows * self.width, 0)
            outputs, recalling = self._sums(), self._sums()
            with k.loop(self.rows) as row:
                factors = now.decay[row], now.key[row], now.query[row], following.decayed_key[row]
                self._update(row, ahead, factors, corrections, outputs, recalling)
            output = self.stage.output[first + token] + self.output_channel
            for (offset, _), total, old, new in zip(self.vectors, outputs, recalled, recalling, strict=True):
                (output + offset).store(total.value)
                old.value = new.value

    def _update(
        self,
        row: Value,
        ahead: Pointer,
        factors: tuple[Value, Value, Value, Value],
        corrections: list[Value],
        outputs: list[Variable],
        recalling: list[Variable],
    ) -> None:
        decay, key, query, next_key = factors
        for (offset, lanes), correction, output, recall in zip(
            self.vectors, corrections, outputs, recalling, strict=True
        ):
            place = self.state + row * self.width + offset
            if offset % _LINE == 0:
                (ahead + row * self.width + offset).prefetch(2)
            cells = fma(correction, key, place.load(lanes) * decay)
            place.store(cells)
            output.value = fma(cells, query, output.value)
            recall.value = fma(cells, next_key, recall.value)

    def _sums(self) -> list[Variable]:
        return [self.k.variable(f32[lanes]) for _, lanes in self.vectors]

    def _load(self, row: Pointer) -> list[Value]:
        return [(row + offset).load(lanes) for offset, lanes in self.vectors]
