"""compressed-tensors, which llm-compressor writes. Codes are [outputs, inputs]: as they are, or packed along rows."""

from collections.abc import Callable

import numpy as np

from skerry.checkpoints import StoredTensor
from skerry.checkpoints.reading import damaged
from skerry.formats import GroupedFormat, InputRounding, dequantize, grouped_rows
from skerry.layouts import fp8, mxfp4
from skerry.layouts.compressed_config import Scheme, read_schemes
from skerry.layouts.compressed_targets import Targets
from skerry.layouts.gptq import ELEMENTS
from skerry.layouts.modules import FLOATS, Layout, Modules, bits_of, column_groups, integers, pieces, unpacked
from skerry.layouts.options import Options

_INDICES = ("I32", "I64")


def read_layout(options: Options) -> Layout:
    targets = Targets(read_schemes(options), options)

    def convert(modules: Modules) -> None:
        for name in modules.with_suffix(".weight_scale"):
            scheme = targets.scheme_for(name)
            if scheme is None:
                modules.refuse(f"{name} is quantized, but none of the config_groups has it as a target")
            if not scheme.is_float:
                _convert_integers(modules, name, scheme)
            elif scheme.bits == 8:
                fp8.convert(modules, f"{name}.weight", modules.take(f"{name}.weight_scale", FLOATS), scheme.block)
            else:
                _convert_mxfp4(modules, name)
        modules.drop(*fp8.UNUSED_SCALES)

    return convert


def _convert_mxfp4(modules: Modules, name: str) -> None:
    scales = modules.take_matrix(f"{name}.weight_scale", mxfp4.SCALE_TYPES)
    codes = modules.take(f"{name}.weight_packed", ("U8",), (scales.shape[0], 16 * scales.shape[1]))
    mxfp4.add(modules, f"{name}.weight", codes, scales)


def _convert_integers(modules: Modules, name: str, scheme: Scheme) -> None:
    if is_packed := f"{name}.weight_packed" in modules.tensors:
        stated = modules.take(f"{name}.weight_shape", _INDICES, (2,))
        bits, (rows, columns) = scheme.bits, integers(stated).tolist()
        codes = modules.take(f"{name}.weight_packed", ("I32",), (rows, pieces(columns * bits, 32)))
    else:
        codes = modules.take_matrix(f"{name}.weight", ("I8",))
        bits, (rows, columns) = 8, codes.shape
    shape, group = (rows, columns), min(scheme.block[1], columns)
    scales = modules.take(f"{name}.weight_scale", FLOATS, *fp8.grid_shapes(shape, scheme.block))
    scale, read_scales = fp8.row_scales(scales, shape, scheme.block)
    read_zeros = _zero_points(modules, f"{name}.weight_zero_point", scheme, shape, bits)
    g_idx = (modules.take if scheme.ordered else modules.take_if_present)(f"{name}.weight_g_idx", _INDICES, (columns,))
    order, rounding = column_groups(g_idx, group), _input_rounding(modules, name, scheme)
    format = GroupedFormat(ELEMENTS[bits], columns, group, scale, read_zeros is not None, order, rounding)

    def read(first: int, stop: int) -> np.ndarray:
        stream = codes.rows(first, stop) if is_packed else codes.rows(first, stop) ^ 128
        return grouped_rows(format, stream, read_scales(first, stop), read_zeros(first, stop) if read_zeros else None)

    modules.add(f"{name}.weight", codes, format, shape, read)


def _zero_points(
    modules: Modules, name: str, scheme: Scheme, shape: tuple[int, int], bits: int
) -> Callable[[int, int], np.ndarray] | None:
    """They are signed bytes, or unsigned and packed down the rows."""
    if scheme.symmetric and name not in modules.tensors:
        return None
    if name in modules.tensors and modules.tensors[name].format.name == "I32" and scheme.block[0] == 1:
        packed = modules.take(name, ("I32",), (pieces(shape[0] * bits, 32), pieces(shape[1], scheme.block[1])))
        return lambda first, stop: unpacked(bits_of(packed).T, bits, first, stop)
    signed = modules.take(name, ("I8",), *fp8.grid_shapes(shape, scheme.block))

    def read(first: int, stop: int) -> np.ndarray:
        points: np.ndarray = fp8.grid_rows(bits_of(signed), shape, scheme.block, first, stop) + (1 << bits - 1)
        if int(points.max()) >> bits:
            raise damaged(signed.path, f"tensor {name!r} has a zero point that does not fit {bits} bits")
        return points

    return read


def _input_rounding(modules: Modules, name: str, scheme: Scheme) -> InputRounding | None:
    if scheme.inputs != "static":
        return InputRounding(scheme.symmetric_inputs) if scheme.inputs == "dynamic" else None
    scale = modules.take(f"{name}.input_scale", FLOATS, (1,))
    take = modules.take_if_present if scheme.symmetric_inputs else modules.take
    zero = take(f"{name}.input_zero_point", ("I8",), (1,))
    return InputRounding(scheme.symmetric_inputs, lambda: (_positive(scale), int(integers(zero)[0]) if zero else 0))


def _positive(scale: StoredTensor) -> float:
    value = float(dequantize(scale.format, scale.read())[0])
    if not 1e-30 < value < 1e30:
        raise damaged(scale.path, f"tensor {scale.name!r} is {value:g}, which is no scale for activations")
    return value
