"""AWQ's GEMM layout: `qweight` is [inputs, words] and `qzeros` is [groups, words], with eight outputs in a word."""

import numpy as np

from skerry.formats import GroupedFormat, grouped_rows
from skerry.layouts.gptq import Schemes, group_sizes
from skerry.layouts.modules import FLOATS, Layout, Modules, bits_of, finite, float_type, pieces, unpacked
from skerry.layouts.options import Options

_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


def read_layout(options: Options) -> Layout:
    for key in ("version", "format", "checkpoint_format"):
        options.choice(key, ("gemm",), "gemm")
    options.flag("zero_point", True)
    bits = options.choice("w_bit" if "w_bit" in options else "bits", (4,), 4)
    usual = options.group_size("q_group_size" if "q_group_size" in options else "group_size", 128)
    groups = group_sizes(options, usual, options.tables("dynamic"))
    return layout(Schemes(frozenset({bits}), groups, symmetric=False))


def layout(schemes: Schemes) -> Layout:
    def convert(modules: Modules) -> None:
        for name in modules.with_suffix(".qweight"):
            _convert(modules, name, schemes)

    return convert


def _convert(modules: Modules, name: str, schemes: Schemes) -> None:
    codes = modules.take_matrix(f"{name}.qweight", ("I32",))
    scales = modules.take_matrix(f"{name}.scales", FLOATS)
    (columns, words), groups = codes.shape, scales.shape[0]
    if scales.shape[1] != 8 * words:
        modules.misshapen(scales, str([groups, 8 * words]))
    zeros = modules.take(f"{name}.qzeros", ("I32",), (groups, words))
    format = GroupedFormat("int4", columns, schemes.group(modules, scales, columns), float_type(scales), True)

    def read(first: int, stop: int) -> np.ndarray:
        span, wanted = slice(first // 8, pieces(stop, 8)), np.arange(first % 8, first % 8 + stop - first)
        nibbles = wanted // 8 * 8 + np.take(_NIBBLE_OF_OUTPUT, wanted % 8)
        points = unpacked(bits_of(zeros)[:, span], 4, 0, 8 * (span.stop - span.start))[nibbles]
        steps = finite(scales, bits_of(scales)[:, first:stop].T)
        return grouped_rows(format, _streams(bits_of(codes)[:, span])[nibbles], steps, points)

    modules.add(f"{name}.weight", codes, format, (8 * words, columns), read)


def packed_outputs(streams: np.ndarray) -> np.ndarray:
    """The reverse of reading: uint32 [outputs, words] with eight inputs in a word, to [inputs, outputs / 8]."""
    by_nibble = streams.reshape(-1, 8, streams.shape[1])[:, np.argsort(_NIBBLE_OF_OUTPUT)]
    return _streams(by_nibble.reshape(streams.shape))


def _streams(stored: np.ndarray) -> np.ndarray:
    """[inputs, words] to a row for each nibble of each word, with eight inputs in a word.

    Each 8 by 8 square of nibbles is transposed by swapping its corners, then theirs, without unpacking it.
    """
    inputs, words = stored.shape
    squares = np.zeros((pieces(inputs, 8), 8, words), np.uint32)
    squares.reshape(-1, words)[:inputs] = stored
    for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = np.moveaxis(squares.reshape(-1, 2, side * words), 1, 0)
        difference = (upper >> 4 * side ^ lower) & mask
        lower ^= difference
        upper ^= difference << 4 * side
    return squares.T.reshape(8 * words, -1)
