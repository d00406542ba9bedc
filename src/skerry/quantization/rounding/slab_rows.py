"""From the codes [columns, rows] and notes [sub-blocks, NOTES, rows] of a slab to its stored rows."""

import numpy as np

from skerry.backends.cpu.vector import InstructionSet, Kernel, Pointer, Value, f32, nearest_int, to_half, u8, u32
from skerry.formats import F32, BlockFormat, GridFormat, GroupedFormat, grouped_rows
from skerry.quantization.encoder import Encoder
from skerry.quantization.encoder.grid import divide
from skerry.quantization.encoder.runs import RUN, run_fields
from skerry.quantization.encoder.storage import LaneBlocks, store_blocks
from skerry.quantization.rounding.blocks import NOTES
from skerry.quantization.rounding.run_choices import RUNS, SCALE, D


def store(k: Kernel, format: BlockFormat | GridFormat) -> None:
    """(codes, notes, stored rows, blocks in a row, rows)."""
    codes, notes, stored, blocks, rows = k.pointer(u8), k.pointer(f32), k.pointer(u8), k.integer(), k.integer()
    lanes, note_count = k.isa.lanes, format.block // format.sub_block * NOTES
    block_notes = k.scratch(f32[lanes], note_count)
    with k.loop(0, rows, lanes) as row, k.loop(blocks) as block:
        with k.loop(note_count) as i:
            block_notes[i] = (notes + ((block * note_count + i) * rows + row)).load(lanes)
        if isinstance(format, GridFormat):
            fields = _grid_fields(format, block_notes)
        else:
            fields = _block_fields(format, block_notes, codes + (block * format.block * rows + row), rows)
        destinations = [stored + ((row + lane) * blocks + block) * format.block_bytes for lane in range(lanes)]
        store_blocks(format, fields, destinations)


def _block_fields(format: BlockFormat, notes: Pointer, first_codes: Pointer, rows: Value) -> LaneBlocks:
    k, words = notes.k, u32[notes.element.lanes]
    codes = k.scratch(words, format.block)
    with k.loop(format.block) as column:
        codes[column] = (first_codes + column * rows).load(words.lanes).to(u32)
    if not format.scales:
        return LaneBlocks(codes, to_half(notes[0]), to_half(notes[1] * format.min_sign))
    scales, mins = k.scratch(words, format.scales.count), k.scratch(words, format.scales.count)
    with k.loop(format.scales.count) as index:
        step, low, step_unit, low_unit = (notes[index * NOTES + i] for i in range(4))
        scales[index] = (nearest_int(divide(step, step_unit)) + format.scales.zero).view(u32)
        mins[index] = nearest_int(divide(low, low_unit)).view(u32)
    return LaneBlocks(codes, to_half(notes[2]), to_half(notes[3] * format.min_sign), scales, mins)


def _grid_fields(format: GridFormat, notes: Pointer) -> LaneBlocks:
    k, words, run_count = notes.k, u32[notes.element.lanes], format.sub_block // RUN
    runs, scales = k.scratch(words, format.block // RUN), k.scratch(words, format.scales.count)
    with k.loop(format.scales.count) as index:
        scales[index] = nearest_int(notes[index * NOTES + SCALE]).view(u32)
        for i in range(run_count):
            runs[index * run_count + i] = notes[index * NOTES + RUNS + i].view(u32)
    indices, signs = run_fields(format, runs)
    return LaneBlocks(indices, to_half(notes[D]), scales=scales, signs=signs)


def store_groups(format: GroupedFormat, codes: np.ndarray, notes: np.ndarray, isa: InstructionSet) -> np.ndarray:
    steps, lows = np.ascontiguousarray(notes[:, 0].T), notes[:, 1].T
    scales = Encoder(F32, format.scale, isa)(steps.view(np.uint8)).view(f"u{format.scale.block_bytes}")
    zeros = np.rint(np.divide(-lows, steps, out=np.ones_like(steps), where=steps != 0)) if format.zero_points else None
    return grouped_rows(format, _bit_stream(codes, format.bits).T, scales, zeros)


def _bit_stream(codes: np.ndarray, bits: int) -> np.ndarray:
    """Each row's codes, end to end, as [bytes, rows]. Eight codes fill `bits` bytes."""
    eights = np.pad(codes, ((0, -len(codes) % 8), (0, 0))).reshape(-1, 8, codes.shape[1])
    stream = np.zeros((len(eights), bits, codes.shape[1]), np.uint8)
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        stream[:, byte] |= eights[:, i] << shift
        if shift + bits > 8:
            stream[:, byte + 1] |= eights[:, i] >> 8 - shift
    return stream.reshape(-1, codes.shape[1])[: -(-len(codes) * bits // 8)]
