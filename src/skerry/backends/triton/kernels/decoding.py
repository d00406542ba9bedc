"""Packed weights to floats in registers: the one routine behind every product, and the embedding look-up."""

import torch
import triton
import triton.language as tl

from skerry.backends.triton import packing

UNIT = tl.constexpr(packing.UNIT)
PANEL = tl.constexpr(packing.PANEL)
_EACH_BYTE = tl.constexpr(0x01010101)

# Converting an integer to a float is among a GPU's slowest instructions. But an integer under 2^24, read as a float32,
# already is that integer times 2^-149. The scale takes up all of that factor that it can without overflowing.
_SHRINK = tl.constexpr(2.0**-48)
_CODE_TO_SHRUNK = tl.constexpr(2.0 ** (149 - 48))


@triton.constexpr_function
def shortfall(layout):
    """What `decode`'s results must be multiplied by."""
    return 1.0 if layout.float_type else 1 / _SHRINK.value


@triton.jit
def decode(packed, row, unit):
    """Rows [R, 1, 1] and units [1, U, 1] as 8 float32 quads [R, U, 4], each 4 columns of every unit, in order."""
    L: tl.constexpr = packed.layout.value
    panel, lane = (row // PANEL).to(tl.int64), row % PANEL
    first_word = packed.codes + panel * (L.units * L.words * PANEL) + lane + unit * (L.words * PANEL)
    words = ()
    for word in tl.static_range(tl.constexpr(L.words)):
        words += (tl.load(first_word + word * PANEL).to(tl.uint32, bitcast=True),)
    if L.float_type == "":
        steps, lows = _steps_and_lows(packed, panel, lane, unit)
        return _integer_quads(words, steps, lows, L)
    else:
        return _float_quads(words, L)


@triton.jit
def _float_quads(words, L: tl.constexpr):
    column = tl.arange(0, 4)[None, None, :]
    quads = ()
    for quad in tl.static_range(8):
        if L.float_type == "float32":
            even = tl.where(column < 2, words[4 * quad], words[4 * quad + 2])
            odd = tl.where(column < 2, words[4 * quad + 1], words[4 * quad + 3])
            quads += (tl.where(column % 2 == 0, even, odd).to(tl.float32, bitcast=True),)
        else:
            bits = tl.where(column < 2, words[2 * quad], words[2 * quad + 1]) >> (column % 2 * 16).to(tl.uint32)
            if L.float_type == "float16":
                quads += (bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32),)
            else:
                quads += ((bits << 16).to(tl.float32, bitcast=True),)
    return quads


@triton.jit
def _steps_and_lows(packed, panel, lane, unit):
    """For each sub-block of a unit, the two numbers in weight = code * step + low."""
    L: tl.constexpr = packed.layout.value
    HALVES: tl.constexpr = PANEL * (2 if L.min_sign else 1)
    halves = packed.halves + panel * (L.units // L.block_units * HALVES) + lane + unit // L.block_units * HALVES
    d = tl.load(halves).to(tl.float32)
    if L.min_sign:
        dmin = tl.load(halves + PANEL).to(tl.float32) * L.min_sign
    if L.scale_bits:
        fields = tl.load(packed.scales + panel * (L.units * PANEL) + lane + unit * PANEL).to(tl.int32)
    steps, lows = (), ()
    for _ in tl.static_range(tl.constexpr(L.sub_blocks)):
        step = d
        if L.scale_bits:
            step *= (fields & (1 << L.scale_bits) - 1).to(tl.float32) - L.scale_zero
            fields >>= L.scale_bits
        low = step * -L.zero
        if L.min_bits:
            low += dmin * (fields & (1 << L.min_bits) - 1).to(tl.float32)
            fields >>= L.min_bits
        elif L.min_sign:
            low += dmin
        steps += (step,)
        lows += (low,)
    return steps, lows


@triton.constexpr_function
def _bits_below(planes, plane):
    return sum(planes[:plane])


@triton.jit
def _integer_quads(words, steps, lows, L: tl.constexpr):
    # Three of a word's four codes are masked where they lie. The fourth is above bit 24, and has to move.
    byte = tl.arange(0, 4)[None, None, :]
    move = tl.where(byte == 3, 24, 0).to(tl.uint32)
    mask = (255 << byte % 3 * 8).to(tl.uint32)
    factor = tl.where(byte == 1, 2.0**-8, tl.where(byte == 2, 2.0**-16, 1.0)) * _CODE_TO_SHRUNK
    quads = ()
    for sub_block in tl.static_range(tl.constexpr(L.sub_blocks)):
        step, low = steps[sub_block] * factor, lows[sub_block] * _SHRINK
        for quad in tl.static_range(8 // L.sub_blocks * sub_block, 8 // L.sub_blocks * (sub_block + 1)):
            codes = 0
            for plane in tl.static_range(len(L.planes)):
                word = words[_bits_below(L.planes, plane) + quad * L.planes[plane] // 8]
                bits = word >> quad * L.planes[plane] % 8 & ((1 << L.planes[plane]) - 1) * _EACH_BYTE
                codes = bits << _bits_below(L.planes, plane) | codes
            if len(L.codebook) > 0:
                codes = _look_up(codes, L)
            quads += ((codes >> move & mask).to(tl.float32, bitcast=True) * step + low,)
    return quads


@triton.jit
def _look_up(codes, L: tl.constexpr):
    """Replace each byte of a word by its entry in the codebook. Each bit of the code rules out half of the entries."""
    entries = ()
    for code in tl.static_range(len(L.codebook)):
        entries += (tl.full((1, 1, 1), L.codebook[code] * _EACH_BYTE, tl.uint32),)
    for bit in tl.static_range(tl.constexpr(L.words)):
        is_set = (codes >> bit & _EACH_BYTE) * 255
        kept = ()
        for pair in tl.static_range(len(entries) // 2):
            kept += (entries[2 * pair] ^ (entries[2 * pair] ^ entries[2 * pair + 1]) & is_set,)
        entries = kept
    return entries[0]


@triton.jit
def decode_tile(packed, row, unit):
    """The weights themselves, as float32 [R, U * 32]."""
    q = decode(packed, row, unit)
    tile = tl.join(tl.join(tl.join(q[0], q[1]), tl.join(q[2], q[3])), tl.join(tl.join(q[4], q[5]), tl.join(q[6], q[7])))
    tile = tile.permute(0, 1, 5, 4, 3, 2).reshape(row.shape[0], unit.shape[1] * UNIT)
    return tile * shortfall(packed.layout.value)


@triton.jit
def _embed(packed, tokens, out, scale, UNITS: tl.constexpr):
    L: tl.constexpr = packed.layout.value
    token, first = tl.program_id(0), tl.program_id(1) * UNITS
    row = tl.load(tokens + token + tl.arange(0, 1))[:, None, None]
    tile = decode_tile(packed, row, (first + tl.arange(0, UNITS)[None, :, None]) % L.units)
    column = first * UNIT + tl.arange(0, UNITS * UNIT)[None, :]
    tl.store(out + token * L.columns + column, tile * scale, column < L.columns)


def embed(table: packing.Packed, tokens: torch.Tensor, scale: float) -> torch.Tensor:
    layout, units = table.layout.value, 32
    out = torch.empty(len(tokens), layout.columns, dtype=torch.float32, device=tokens.device)
    _embed[len(tokens), triton.cdiv(layout.units, units)](table, tokens, out, scale, units, num_warps=1)
    return out
