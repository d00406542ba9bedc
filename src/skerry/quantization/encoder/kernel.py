"""The encoding kernel for any format. Each lane works on a block of its own, so no search sums across lanes."""

from skerry.backends.cpu.vector import Kernel, Pointer, Value, Variable, f32, i32, maximum, minimum, where
from skerry.formats import BlockFormat, FloatFormat, GridFormat
from skerry.quantization.encoder.importance import favour_outliers
from skerry.quantization.encoder.run_search import search_runs
from skerry.quantization.encoder.search import search
from skerry.quantization.encoder.storage import load_floats, store_blocks, store_floats, transpose

NEGLIGIBLE = 1e-12  # far below any float16 step; squares of less would be subnormal, and slow


def encode(k: Kernel, source: FloatFormat, target: BlockFormat | FloatFormat | GridFormat) -> None:
    """(floats, stored bytes, count of the target's blocks, each column's importance, blocks in a row or 0 for none).

    Gives the largest magnitude's bits, so NaN shows.
    """
    floats, stored, blocks = k.pointer(), k.pointer(), k.integer()
    peak = k.variable(i32[k.isa.lanes])
    if isinstance(target, FloatFormat):
        _convert(source, target, floats, stored, blocks, peak)
    else:
        _quantize(source, target, floats, stored, blocks, peak)
    k.give(peak.value.max())


def _watch(peak: Variable, x: Value) -> Value:
    peak.value = maximum(peak.value, x.view(i32) & 0x7FFFFFFF)
    return x


def _convert(
    source: FloatFormat, target: FloatFormat, floats: Pointer, stored: Pointer, count: Value, peak: Variable
) -> None:
    k = count.k
    whole = count - count % k.isa.lanes
    for first, stop, lanes in ((0, whole, k.isa.lanes), (whole, count, 1)):
        with k.loop(first, stop, lanes) as i:
            x = load_floats(source, floats + i * source.block_bytes, lanes)
            store_floats(target, stored + i * target.block_bytes, _watch(peak, x))


def _quantize(
    source: FloatFormat,
    target: BlockFormat | GridFormat,
    floats: Pointer,
    stored: Pointer,
    count: Value,
    peak: Variable,
) -> None:
    k, lanes = count.k, count.k.isa.lanes
    by_column, row_blocks = k.pointer(f32), k.integer()
    tile, importance = k.scratch(f32[lanes], target.block), k.scratch(f32[lanes], target.block)
    with k.loop(0, count, lanes) as first:
        blocks = [minimum(first + lane, count - 1) for lane in range(lanes)]  # spare lanes repeat the last block
        with k.loop(0, target.block, lanes) as column:
            starts = [floats + (block * target.block + column) * source.block_bytes for block in blocks]
            for start in starts:
                (start + lanes * target.block * source.block_bytes).prefetch(2)
            for i, x in enumerate(transpose([load_floats(source, start, lanes) for start in starts])):
                tile[column + i] = where(abs(_watch(peak, x)) < NEGLIGIBLE, 0.0, x)
        favour_outliers(target, tile, importance)
        with k.when(row_blocks.differs(0)):
            starts = [by_column + block % row_blocks * target.block for block in blocks]
            with k.loop(0, target.block, lanes) as column:
                for i, weight in enumerate(transpose([(start + column).load(lanes) for start in starts])):
                    importance[column + i] *= weight
        found = (
            search_runs(target, tile, importance)
            if isinstance(target, GridFormat)
            else search(target, tile, importance)
        )
        store_blocks(target, found, [stored + block * target.block_bytes for block in blocks])
