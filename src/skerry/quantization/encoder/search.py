"""From floats to the canonical form: fit each sub-block, then round the fits to what the format can store."""

import itertools

from skerry.backends.cpu.vector import (
    Pointer,
    Value,
    clip,
    f32,
    from_half,
    maximum,
    nearest_int,
    rint,
    to_half,
    u32,
    where,
)  # fmt: skip
from skerry.formats import BlockFormat, Field
from skerry.quantization.encoder.grid import Best, Grid, SubBlock, divide, each
from skerry.quantization.encoder.storage import LaneBlocks


def search(format: BlockFormat, tile: Pointer, importance: Pointer) -> LaneBlocks:
    """`tile` and `importance` hold a vector for each of a block's columns."""
    k = tile.k
    codes = k.scratch(u32[k.isa.lanes], format.block)
    if format.scales:
        return _with_sub_blocks(format, format.scales, tile, importance, codes)
    block = SubBlock(format, tile, importance)
    # Others round evenly spaced levels with no search at all, so a full one would be the slower.
    fitted, _ = block.fit(brief=not format.codebook)
    d, dmin = to_half(fitted.step), to_half(fitted.low * format.min_sign)
    block.write_codes(Grid(from_half(d), from_half(dmin) * format.min_sign), codes)
    return LaneBlocks(codes, d, dmin)


def _with_sub_blocks(
    format: BlockFormat, scale_field: Field, tile: Pointer, importance: Pointer, codes: Pointer
) -> LaneBlocks:
    k, count = tile.k, scale_field.count

    def sub_block(index: Value) -> SubBlock:
        return SubBlock(format, tile + index * format.sub_block, importance + index * format.sub_block)

    steps, lows, mean_levels = (k.scratch(tile.element, count) for _ in range(3))
    widest, deepest = k.variable(tile.element), k.variable(tile.element)
    with k.loop(count) as index:
        (step, low), mean_level = sub_block(index).fit()
        steps[index], lows[index], mean_levels[index] = step, low, mean_level
        widest.value = where(abs(step) > abs(widest.value), step, widest.value)
        deepest.value = maximum(deepest.value, low * format.min_sign)

    scale_range, min_range = multiples(scale_field), multiples(format.mins) if format.mins else (0, 1)
    d, dmin = half_covering(widest.value / max(scale_range, key=abs)), half_covering(deepest.value / min_range[1])
    step_unit, low_unit = from_half(d), from_half(dmin) * format.min_sign

    scales, mins = k.scratch(codes.element, count), k.scratch(codes.element, count)
    with k.loop(count) as index:
        values, best = sub_block(index), Best(k, 2)
        with each(k, list(itertools.product((0, -1, 1), (-0.5, 0.5) if format.mins else (0,)))) as (wider, deeper):
            scale = clip(rint(divide(steps[index], step_unit)) + wider, *scale_range)
            low = lows[index] + (steps[index] - scale * step_unit) * mean_levels[index]  # pivot about the mean
            depth = rint(clip(divide(low, low_unit) + deeper, *min_range))
            best.offer(values.error(Grid(scale * step_unit, depth * low_unit)), scale, depth)
        scale, depth = best.values
        values.write_codes(Grid(scale * step_unit, depth * low_unit), codes + index * format.sub_block)
        scales[index], mins[index] = (nearest_int(scale) + scale_field.zero).view(u32), nearest_int(depth).view(u32)
    return LaneBlocks(codes, d, dmin, scales, mins)


def multiples(field: Field) -> tuple[int, int]:
    """The least and the most that a sub-block's scale or minimum can be, in the block's units."""
    return -field.zero, (1 << field.bits) - 1 - field.zero


def half_covering(x: Value) -> Value:
    """As float16, rounded outward where that is subnormal and coarse, so that the largest multiple still reaches."""
    return to_half(x + where(x < 0, -(2.0**-25), x.k.constant(f32, 2.0**-25)))
