"""FP8 in E4M3, with a scale for each block, row or tensor. The scale multiplies, even where it is named `_inv`."""

import math
from collections.abc import Callable

import numpy as np

from skerry.checkpoints import StoredTensor
from skerry.checkpoints.reading import damaged
from skerry.formats import F32, FloatFormat, GroupedFormat, grouped_rows
from skerry.layouts.modules import FLOATS, Layout, Modules, bits_of, finite, float_type, pieces, powers_of_two
from skerry.layouts.options import WHOLE_ROW, Options

UNUSED_SCALES = (".input_scale", "activation_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale")
_EXPONENTS = ("F8_E8M0", "U8")
SCALE_TYPES = (*FLOATS, *_EXPONENTS)
_WHOLE_TENSOR = (WHOLE_ROW, WHOLE_ROW)


def read_layout(options: Options) -> Layout:
    options.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    options.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    block = options.block_size("weight_block_size") if "weight_block_size" in options else _WHOLE_TENSOR

    def convert_all(modules: Modules) -> None:
        for suffix in ("_scale_inv", "_scale"):
            for name in modules.with_suffix(suffix):
                if name in modules.tensors:
                    scales = modules.take(name + suffix, SCALE_TYPES)
                    by_tensor = suffix == "_scale" and scales.shape == (1,)  # as embeddings are, beside any blocks
                    convert(modules, name, scales, _WHOLE_TENSOR if by_tensor else block)
        modules.drop(*UNUSED_SCALES)

    return convert_all


def convert(modules: Modules, name: str, scales: StoredTensor, block: tuple[int, int]) -> None:
    """`name` is a matrix, or the stacked matrices of experts, and stays the weight's name."""
    codes = modules.take(name, ("F8_E4M3",))
    if len(codes.shape) < 2:
        modules.misshapen(codes, "a matrix")
    if scales.shape not in (shapes := grid_shapes(codes.shape, block)):
        modules.misshapen(scales, str(list(shapes[0])))
    columns, (scale, read_scales) = codes.shape[-1], row_scales(scales, codes.shape, block)
    format = GroupedFormat("e4m3", columns, min(block[1], columns), scale)

    def read(first: int, stop: int) -> np.ndarray:
        return grouped_rows(format, numbers(codes, codes.rows(first, stop)), read_scales(first, stop))

    modules.add(name, codes, format, codes.shape, read)


def numbers(codes: StoredTensor, rows: np.ndarray) -> np.ndarray:
    """`rows` of `codes`, once they are known to hold neither of E4M3's NaNs, which kernels would take for 480."""
    if rows.max(initial=0) == 0xFF or rows.view(np.int8).max(initial=0) == 0x7F:
        raise damaged(codes.path, f"tensor {codes.name!r} has a weight that is not a number")
    return rows


def grid_shapes(shape: tuple[int, ...], block: tuple[int, int]) -> list[tuple[int, ...]]:
    """The shapes that one value for each block may have. The last blocks may be partial."""
    *stack, rows, columns = shape
    grid = (*stack, pieces(rows, block[0]), pieces(columns, block[1]))
    return [grid, *(grid[:axes] for axes in range(1, len(grid)) if math.prod(grid[axes:]) == 1)]


def grid_rows(grid: np.ndarray, shape: tuple[int, ...], block: tuple[int, int], first: int, stop: int) -> np.ndarray:
    """The values of the blocks that each of these rows crosses."""
    matrix, row = np.divmod(np.arange(first, stop), shape[-2])
    blocks = grid.reshape(-1, pieces(shape[-2], block[0]), pieces(shape[-1], block[1]))
    picked: np.ndarray = blocks[matrix, row // block[0]]
    return picked


def row_scales(
    scales: StoredTensor, shape: tuple[int, ...], block: tuple[int, int]
) -> tuple[FloatFormat, Callable[[int, int], np.ndarray]]:
    """The type of the scales of a range of rows, and what reads them."""
    are_exponents = scales.format.name in _EXPONENTS

    def read(first: int, stop: int) -> np.ndarray:
        stored = grid_rows(bits_of(scales), shape, block, first, stop)
        if are_exponents:
            powers: np.ndarray = np.ldexp(np.float32(1), powers_of_two(scales, stored).astype(np.int32) - 127)
            return powers
        return finite(scales, stored)

    return F32 if are_exponents else float_type(scales), read
