"""Packed weights to floats in registers: the one routine behind every product, and the embedding look-up."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"

import torch
import triton
import triton.language as tl

from skerry.backends.triton import coverage, packing

UNIT = tl.constexpr(coverage.UNIT)
PANEL = tl.constexpr(packing.PANEL)
_EACH_BYTE = tl.constexpr(0x01010101)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Converting an integer to a float is among a GPU's slowest instructions. But an integer under 2^24, read as a float32,
# already is that integer times 2^-149. The scale takes up all of that factor that it can without overflowing.
_SHRINK = tl.constexpr(2.0**-48)
_CODE_TO_SHRUNK = tl.constexpr(2.0 ** (149 - 48))
_E4M3_TO_SHRUNK = tl.constexpr(2.0 ** (120 - 48))  # a float32's exponent is biased by 120 more


@triton.constexpr_function
def shortfall(layout):
    """What `decode`'s results must be multiplied by."""
    return 1.0 if layout.float_type else 1 / _SHRINK.value


@triton.jit
def fetch(packed, row, unit):
    """The stored bits of rows [R, 1] and units [1, U], for `decode`. Units past the end of a row wrap round."""
    L: tl.constexpr = packed.layout.value
    HALVES: tl.constexpr = 2 if L.min_sign else 1
    panel, lane, unit = (row // PANEL).to(tl.int64), row % PANEL, unit % L.units
    first_word = packed.codes + panel * (L.units * L.words * PANEL) + lane + unit * (L.words * PANEL)
    words, halves, scales = (), (), ()
    for word in tl.static_range(tl.constexpr(L.words)):
        words += (tl.load(first_word + word * PANEL).to(tl.uint32, bitcast=True),)
    if packed.halves is not None:
        block = panel * ((L.units + L.block_units - 1) // L.block_units) + unit // L.block_units
        for half in tl.static_range(HALVES):
            halves += (tl.load(packed.halves + (block * HALVES + half) * PANEL + lane),)
        if packed.zeros is not None:
            halves += (tl.load(packed.zeros + block * PANEL + lane),)
    if packed.scales is not None:
        scales += (tl.load(packed.scales + (panel * L.units + unit) * PANEL + lane),)
    return words, halves, scales


@triton.jit
def decode(stored, L: tl.constexpr):
    """Eight float32 quads [R, U, 2, 2], each four neighbouring columns of every unit, in order."""
    words, halves, scales = stored
    if L.e4m3:
        return _e4m3_quads(words, halves[0].to(tl.float32))
    elif L.float_type == "":
        steps, lows = _steps_and_lows(halves, scales, L)
        return _integer_quads(words, steps, lows, L)
    else:
        return _float_quads(words, L)


@triton.jit
def _float_quads(words, L: tl.constexpr):
    quads = ()
    for quad in tl.static_range(8):
        if L.float_type == "float32":
            even, odd = tl.join(words[4 * quad], words[4 * quad + 2]), tl.join(words[4 * quad + 1], words[4 * quad + 3])
            quads += (tl.join(even, odd).to(tl.float32, bitcast=True),)
        else:
            pairs = tl.join(words[2 * quad], words[2 * quad + 1])
            if L.float_type == "float16":
                quads += (tl.join(pairs, pairs >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32),)
            else:
                quads += (tl.join(pairs << 16, pairs >> 16 << 16).to(tl.float32, bitcast=True),)
    return quads


@triton.jit
def _e4m3_quads(words, scale):
    step, quads = (scale * _E4M3_TO_SHRUNK)[:, :, None, None], ()
    for quad in tl.static_range(8):
        word = words[quad].to(tl.int32, bitcast=True)
        on_top = tl.join(tl.join(word << 24, word << 8), tl.join(word << 16, word))
        # The shift spreads the sign, and the mask, 0x87F00000, keeps one copy of it and the other seven bits.
        quads += ((on_top >> 4 & -0x78100000).to(tl.float32, bitcast=True) * step,)
    return quads


@triton.jit
def _steps_and_lows(halves, scales, L: tl.constexpr):
    """For each sub-block of a unit, the two numbers in weight = code * step + low."""
    if L.scale_bits:
        fields = scales[0].to(tl.int32)
    steps, lows = (), ()
    for _ in tl.static_range(tl.constexpr(L.sub_blocks)):
        if L.d_type == "exponent":
            step = (halves[0].to(tl.int32) << 23).to(tl.float32, bitcast=True) * 0.5
        else:
            step = halves[0].to(tl.float32)
        if L.scale_bits:
            step *= (fields & (1 << L.scale_bits) - 1).to(tl.float32) - L.scale_zero
            fields >>= L.scale_bits
        low = step * -halves[1].to(tl.float32) if L.zero_points else step * -L.zero
        if L.min_sign:
            minimum = halves[1].to(tl.float32) * L.min_sign
            if L.min_bits:
                minimum *= (fields & (1 << L.min_bits) - 1).to(tl.float32)
                fields >>= L.min_bits
            low += minimum
        steps += (step,)
        lows += (low,)
    return steps, lows


@triton.constexpr_function
def _bits_below(planes, plane):
    return sum(planes[:plane])


@triton.jit
def _integer_quads(words, steps, lows, L: tl.constexpr):
    # Three of a word's four codes are masked where they lie. The fourth is above bit 24, and has to move.
    quads = ()
    for sub_block in tl.static_range(tl.constexpr(L.sub_blocks)):
        step, low = steps[sub_block] * _CODE_TO_SHRUNK, lows[sub_block] * _SHRINK
        step = tl.join(tl.join(step, step * 2.0**-16), tl.join(step * 2.0**-8, step))
        low = tl.join(tl.join(low, low), tl.join(low, low))
        for quad in tl.static_range(8 // L.sub_blocks * sub_block, 8 // L.sub_blocks * (sub_block + 1)):
            codes = 0
            for plane in tl.static_range(len(L.planes)):
                word = words[_bits_below(L.planes, plane) + quad * L.planes[plane] // 8]
                bits = word >> quad * L.planes[plane] % 8 & ((1 << L.planes[plane]) - 1) * _EACH_BYTE
                codes = bits << _bits_below(L.planes, plane) | codes
            if len(L.codebook) > 0:
                codes = _look_up(codes, L)
            codes = tl.join(tl.join(codes & 0xFF, codes & 0xFF0000), tl.join(codes & 0xFF00, codes >> 24))
            quads += (codes.to(tl.float32, bitcast=True) * step + low,)
    return quads


@triton.jit
def _look_up(codes, L: tl.constexpr):
    """Replace each byte of a word by its entry in a codebook of 16."""
    tl.static_assert(len(L.codebook) == 16)
    pairs = (codes | codes >> 4) & 0x00770077
    nibbles = pairs | pairs >> 8
    lower = _pick_bytes(nibbles, _word_of(L.codebook, 0), _word_of(L.codebook, 4))
    upper = _pick_bytes(nibbles, _word_of(L.codebook, 8), _word_of(L.codebook, 12))
    return lower ^ (lower ^ upper) & (codes >> 3 & _EACH_BYTE) * 255


@triton.constexpr_function
def _word_of(codebook, first):
    return int.from_bytes(bytes(codebook[first : first + 4]), "little")


@triton.jit
def _pick_bytes(nibbles, LOW: tl.constexpr, HIGH: tl.constexpr):
    """Each of four nibbles chooses one of the eight bytes of two words."""
    if _INTERPRETED:  # the interpreter runs no assembly
        table, picked = tl.full((), HIGH << 32 | LOW, tl.uint64), 0
        for byte in tl.static_range(4):
            picked |= (table >> (nibbles >> 4 * byte & 7) * 8 & 255).to(tl.uint32) << 8 * byte
        return picked
    else:
        words = tl.full(nibbles.shape, LOW, tl.uint32), tl.full(nibbles.shape, HIGH, tl.uint32)
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", (words[0], words[1], nibbles), tl.uint32, is_pure=True, pack=1
        )


@triton.jit
def decode_tile(packed, row, unit):
    """The weights themselves, as float32 [R, U * 32]."""
    L: tl.constexpr = packed.layout.value
    q = decode(fetch(packed, row, unit), L)
    tile = tl.join(tl.join(tl.join(q[0], q[1]), tl.join(q[2], q[3])), tl.join(tl.join(q[4], q[5]), tl.join(q[6], q[7])))
    tile = tile.permute(0, 1, 6, 5, 4, 2, 3).reshape(row.shape[0], unit.shape[1] * UNIT)
    return tile * shortfall(L)


@triton.jit(do_not_specialize=["count"])
def _embed(packed, tokens, count, out, scale, TOKENS: tl.constexpr, UNITS: tl.constexpr):
    L: tl.constexpr = packed.layout.value
    token, first = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1) * UNITS
    row = tl.load(tokens + token, token < count, 0)
    tile = decode_tile(packed, row, first + tl.arange(0, UNITS)[None, :])
    column = first * UNIT + tl.arange(0, UNITS * UNIT)[None, :]
    inside = (token < count) & (column < L.columns)
    if packed.order is not None:
        column = tl.load(packed.order + row // L.padded_rows * L.columns + column, inside, 0)
    tl.store(out + token.to(tl.int64) * L.columns + column, tile * scale, inside)


def embed(table: packing.Packed, tokens: torch.Tensor, scale: float) -> torch.Tensor:
    """Rows of any packed matrix, counted through its padded experts."""
    layout, at_once, units = table.layout.value, 16, 8
    out = torch.empty(len(tokens), layout.columns, dtype=torch.float32, device=tokens.device)
    grid = triton.cdiv(len(tokens), at_once), triton.cdiv(layout.units, units)
    _embed[grid](table, tokens, len(tokens), out, scale, at_once, units)
    return out
