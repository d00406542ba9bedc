"""Between stored bytes and registers that hold one block in each lane."""

from collections.abc import Sequence
from dataclasses import dataclass

from skerry.backends.cpu.vector import Pointer, Value, f32, from_bfloat, from_half, to_half, u8, u16, u32
from skerry.formats import BF16, F16, BlockFormat, Field, FloatFormat, GridFormat


@dataclass(frozen=True)
class LaneBlocks:
    """Blocks in the canonical form, one in each lane. Fields are arrays of their unsigned elements as uint32."""

    codes: Pointer  # or a grid's indices
    d: Value  # float16, held as uint16
    dmin: Value | None = None
    scales: Pointer | None = None
    mins: Pointer | None = None
    signs: Pointer | None = None


def load_floats(format: FloatFormat, start: Pointer, lanes: int) -> Value:
    if format.block_bytes == 4:
        return start.cast(f32).load(lanes)
    return {F16: from_half, BF16: from_bfloat}[format](start.cast(u16).load(lanes))


def store_floats(format: FloatFormat, start: Pointer, x: Value) -> None:
    if format.block_bytes == 4:
        start.cast(f32).store(x)
    else:
        start.cast(u16).store({F16: to_half, BF16: _to_bfloat}[format](x))


def _to_bfloat(x: Value) -> Value:
    """The nearest bfloat16, ties to even."""
    bits = x.view(u32)
    return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(u16)


def transpose(rows: Sequence[Value]) -> Sequence[Value]:
    """Of a square. Each round interleaves the upper rows with the lower."""
    size, half = len(rows), len(rows) // 2
    picks = [[start + lane // 2 + lane % 2 * size for lane in range(size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[i].take(pick, rows[i + half]) for i in range(half) for pick in picks]
    return rows


def store_blocks(format: BlockFormat | GridFormat, blocks: LaneBlocks, destinations: Sequence[Pointer]) -> None:
    """Write each lane's block to its destination."""
    k, lanes = blocks.d.k, blocks.d.lanes
    squares = -(-format.block_bytes // (4 * lanes))
    words = k.scratch(u32[lanes], squares * lanes)
    _pack(format, blocks, words)
    rows = k.scratch(u32[lanes], lanes * squares)
    with k.loop(squares) as square:
        for lane, row in enumerate(transpose([words[square * lanes + i] for i in range(lanes)])):
            rows[square + lane * squares] = row
    for lane, destination in enumerate(destinations):
        row_bytes = (rows + lane * squares).cast(u8)
        for start in range(0, format.block_bytes, 4 * lanes):
            (destination + start).store((row_bytes + start).load(min(4 * lanes, format.block_bytes - start)))


def _pack(format: BlockFormat | GridFormat, blocks: LaneBlocks, words: Pointer) -> None:
    """Put every bit where the description says, in little-endian words of 32 bits."""
    parts: dict[int, list[Value]] = {}
    fields: list[tuple[Field | None, Pointer | None]] = [(format.scales, blocks.scales)]
    if isinstance(format, GridFormat):
        d = words.k.scratch(words.element, 1)
        d.store(blocks.d.to(u32))
        fields += [(format.d, d), (format.indices, blocks.codes), (format.signs, blocks.signs)]
    else:
        fields += [(format.codes, blocks.codes), (format.mins, blocks.mins)]
        for offset, half in ((format.d_offset, blocks.d), (format.dmin_offset, blocks.dmin)):
            if offset is not None and half is not None:
                parts.setdefault(offset // 4, []).append(half.to(u32) << offset % 4 * 8)
    for field, elements in fields:
        if field is None or elements is None:
            continue
        for index in range(field.count):
            rest = elements[index] ^ field.stored_flip if field.stored_flip else elements[index]
            for plane in field.planes:
                word, shift = divmod(plane.positions[index], 32)
                parts.setdefault(word, []).append((rest & (1 << plane.width) - 1) << shift)
                rest = rest >> plane.width
    for word, (combined, *others) in parts.items():
        for other in others:
            combined |= other
        words[word] = combined
