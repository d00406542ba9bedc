"""GPTQ: `qweight` is [words, outputs], `scales` is [groups, outputs], and `qzeros` is packed along the outputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import numpy as np

from skerry.checkpoints import StoredTensor
from skerry.checkpoints.reading import damaged
from skerry.formats import GroupedFormat, grouped_rows
from skerry.layouts.modules import FLOATS, Layout, Modules, bits_of, column_groups, finite, float_type, pieces, unpacked
from skerry.layouts.options import Options

ELEMENTS: Mapping[int, Literal["int2", "int3", "int4", "int8"]] = MappingProxyType(
    {2: "int2", 3: "int3", 4: "int4", 8: "int8"}
)
_UNQUANTIZED_BITS = (16, 32)
_MOST_GROUP_SIZES = 64  # each is tried on every module

# Version 1 stores one less than each zero point, and 0 wraps round. GPTQModel subtracts from whole words, so in its
# files a 0 has also borrowed from its neighbour. At 3 bits it works field by field from its version 7, and before
# that what it subtracted was not one.
_GPTQMODEL = re.compile(r"gptqmodel:(\d{1,4})\.")
Zeros = Literal["true", "less one", "less one by word"]


@dataclass(frozen=True)
class Schemes:
    """All that a config allows for any module. A module's shapes then say which it has, so no pattern is matched."""

    bits: frozenset[int]
    groups: frozenset[int]
    symmetric: bool

    @classmethod
    def read(cls, options: Options, overrides: Sequence[Options]) -> "Schemes":
        usual = options.choice("bits", tuple(ELEMENTS))
        groups, every = group_sizes(options, options.group_size("group_size", -1), overrides), (options, *overrides)
        bits = frozenset(each.choice("bits", (*ELEMENTS, *_UNQUANTIZED_BITS), usual) for each in every)
        symmetric = all(each.flag("sym", each is not options) for each in every)
        return cls(bits.difference(_UNQUANTIZED_BITS), groups, symmetric)

    def group(self, modules: Modules, scales: StoredTensor, columns: int) -> int:
        fitting = {min(size, columns) for size in self.groups if pieces(columns, size) == scales.shape[0]}
        if len(fitting) != 1:
            modules.misshapen(scales, f"a count of groups that just one group_size gives for {columns} columns")
        return fitting.pop()


def group_sizes(options: Options, usual: int, overrides: Sequence[Options]) -> frozenset[int]:
    sizes = frozenset((usual, *(each.group_size("group_size", usual) for each in overrides)))
    if len(sizes) > _MOST_GROUP_SIZES:
        options.unsupported(f"a mix of {len(sizes)} group sizes", f"up to {_MOST_GROUP_SIZES}")
    return sizes


def read_layout(options: Options) -> Layout:
    options.forbid("is_marlin_format", "adapter", "rotation")
    options.choice("pack_dtype", ("int32",), "int32")
    version_key = "checkpoint_format" if "checkpoint_format" in options else "format"
    is_v2 = options.choice(version_key, ("gptq", "gptq_v2"), "gptq") == "gptq_v2"
    gptqmodel = _GPTQMODEL.search(str(options.table("meta").get("quantizer")))
    zeros: Zeros = "true" if is_v2 else "less one by word" if gptqmodel else "less one"
    schemes = Schemes.read(options, options.tables("dynamic"))
    if not is_v2 and gptqmodel and int(gptqmodel[1]) < 7 and 3 in schemes.bits and not schemes.symmetric:
        options.unsupported("asymmetric 3-bit GPTQ v1 from a GPTQModel before 7", "its gptq_v2 format")
    return layout(schemes, zeros)


def layout(schemes: Schemes, zeros: Zeros) -> Layout:
    def convert(modules: Modules) -> None:
        for name in modules.with_suffix(".qweight"):
            _convert(modules, name, schemes, zeros)

    return convert


def _convert(modules: Modules, name: str, schemes: Schemes, stored_zeros: Zeros) -> None:
    codes = modules.take_matrix(f"{name}.qweight", ("I32",))
    scales = modules.take_matrix(f"{name}.scales", FLOATS)
    (words, rows), groups = codes.shape, scales.shape[0]
    if scales.shape[1] != rows:
        modules.misshapen(scales, str([groups, rows]))
    shapes = {bits: (groups, pieces(rows * bits, 32)) for bits in sorted(schemes.bits)}
    zeros = modules.take(f"{name}.qzeros", ("I32",), *shapes.values())
    bits, *others = (bits for bits, shape in shapes.items() if shape == zeros.shape)
    if others:
        modules.refuse(f"{codes.name} has too few rows to tell {bits} bits from {others[0]}")
    g_idx = modules.take_if_present(f"{name}.g_idx", ("I32", "I64"))
    columns = g_idx.shape[0] if g_idx else words * 32 // bits
    if g_idx and (len(g_idx.shape) > 1 or pieces(columns * bits, 32) != words):
        modules.misshapen(g_idx, str([words * 32 // bits]))
    group = schemes.group(modules, scales, columns)
    order = column_groups(g_idx, group)
    format = GroupedFormat(ELEMENTS[bits], columns, group, float_type(scales), not schemes.symmetric, order)

    def read(first: int, stop: int) -> np.ndarray:
        points = _zero_points(bits_of(zeros), bits, stored_zeros, first, stop)
        if schemes.symmetric and (points != 1 << bits - 1).any():
            raise damaged(zeros.path, f"tensor {zeros.name!r} does not fit the config's sym and checkpoint_format")
        steps = finite(scales, bits_of(scales)[:, first:stop].T)
        stream = np.ascontiguousarray(bits_of(codes)[:, first:stop]).T  # compact first, or each word misses the cache
        return grouped_rows(format, stream, steps, points if format.zero_points else None)

    modules.add(f"{name}.weight", codes, format, (rows, columns), read)


def _zero_points(words: np.ndarray, bits: int, stored: Zeros, first: int, stop: int) -> np.ndarray:
    if stored == "true":
        return unpacked(words, bits, first, stop)
    if stored == "less one by word" and 32 % bits == 0:
        return unpacked(words + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits, first, stop)
    wrapped: np.ndarray = unpacked(words, bits, first, stop) + 1 & (1 << bits) - 1
    return wrapped
