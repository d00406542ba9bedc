"""The formats that GGUF files hold, under the names that ggml gives them."""

from collections.abc import Mapping
from types import MappingProxyType

from skerry.formats.description import BlockFormat, Field, FloatFormat, Format, Plane
from skerry.formats.grids import IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS


def _striped(width: int, count: int, start: int, stripe: int) -> Plane:
    """ggml's usual packing: `stripe` elements take the low bits of as many bytes, the next the bits above them."""
    per_byte = 8 // width
    return Plane.of(
        width, count, lambda i: (start + i // (stripe * per_byte) * stripe + i % stripe, i // stripe % per_byte * width)
    )


def _six_bit(first: int) -> Field:
    """Q4_K's and Q5_K's scales (`first` 0) or minima (`first` 4), which share 12 bytes."""
    low = Plane.of(4, 8, lambda i: (4 + first + i, 0) if i < 4 else (8 + i, first))
    high = Plane.of(2, 8, lambda i: (4 + first + i, 4) if i < 4 else (first + i, 6))
    return Field((low, high))


_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

F32 = FloatFormat("F32", 4, "float32", (2 - 2**-23) * 2**127)
F16 = FloatFormat("F16", 2, "float16", 65504)
BF16 = FloatFormat("BF16", 2, "bfloat16", (2 - 2**-7) * 2**127)

Q8_0 = BlockFormat("Q8_0", 34, Field((_striped(8, 32, 2, 32),), zero=128, twos_complement=True), d_offset=0)
Q4_0 = BlockFormat("Q4_0", 18, Field((_striped(4, 32, 2, 16),), zero=8), d_offset=0)
Q4_1 = BlockFormat("Q4_1", 20, Field((_striped(4, 32, 4, 16),)), d_offset=0, dmin_offset=2, min_sign=1)
Q5_0 = BlockFormat("Q5_0", 22, Field((_striped(4, 32, 6, 16), _striped(1, 32, 2, 1)), zero=16), d_offset=0)
Q5_1 = BlockFormat(
    "Q5_1", 24, Field((_striped(4, 32, 8, 16), _striped(1, 32, 4, 1))), d_offset=0, dmin_offset=2, min_sign=1
)
IQ4_NL = BlockFormat("IQ4_NL", 18, Field((_striped(4, 32, 2, 16),)), d_offset=0, codebook=_NONLINEAR_LEVELS)
MXFP4 = BlockFormat(
    "MXFP4",
    17,
    Field((_striped(4, 32, 1, 16),)),
    d_offset=0,
    codebook=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # E2M1, doubled
    d_is_exponent=True,
)

Q2_K = BlockFormat(
    "Q2_K",
    84,
    Field((_striped(2, 256, 16, 32),)),
    d_offset=80,
    dmin_offset=82,
    scales=Field((Plane.of(4, 16, lambda i: (i, 0)),)),
    mins=Field((Plane.of(4, 16, lambda i: (i, 4)),)),
)
Q3_K = BlockFormat(
    "Q3_K",
    110,
    Field((_striped(2, 256, 32, 32), _striped(1, 256, 0, 32)), zero=4),
    d_offset=108,
    scales=Field((_striped(4, 16, 96, 8), _striped(2, 16, 104, 4)), zero=32),
)
Q4_K = BlockFormat(
    "Q4_K", 144, Field((_striped(4, 256, 16, 32),)), d_offset=0, dmin_offset=2, scales=_six_bit(0), mins=_six_bit(4)
)
Q5_K = BlockFormat(
    "Q5_K",
    176,
    Field((_striped(4, 256, 48, 32), _striped(1, 256, 16, 32))),
    d_offset=0,
    dmin_offset=2,
    scales=_six_bit(0),
    mins=_six_bit(4),
)
Q6_K = BlockFormat(
    "Q6_K",
    210,
    Field((_striped(4, 256, 0, 64), _striped(2, 256, 128, 32)), zero=32),
    d_offset=208,
    scales=Field((_striped(8, 16, 192, 16),), zero=128, twos_complement=True),
)
IQ4_XS = BlockFormat(
    "IQ4_XS",
    136,
    Field((_striped(4, 256, 8, 16),)),
    d_offset=0,
    scales=Field((_striped(4, 8, 4, 1), _striped(2, 8, 2, 1)), zero=32),
    codebook=_NONLINEAR_LEVELS,
)

# Every format that runs, by the number that a GGUF file gives it. Readers, writers and tests all follow this table.
GGUF_TYPES: Mapping[int, Format] = MappingProxyType({
    0: F32, 1: F16, 30: BF16,
    8: Q8_0, 2: Q4_0, 3: Q4_1, 6: Q5_0, 7: Q5_1,
    10: Q2_K, 11: Q3_K, 12: Q4_K, 13: Q5_K, 14: Q6_K,
    20: IQ4_NL, 23: IQ4_XS, 16: IQ2_XXS, 17: IQ2_XS, 22: IQ2_S, 18: IQ3_XXS, 21: IQ3_S,
    39: MXFP4, 19: IQ1_S, 29: IQ1_M,
})  # fmt: skip
_READ_ONLY = ("MXFP4", "IQ1_S", "IQ1_M")

GGUF_FORMATS = MappingProxyType({format.name: format for format in GGUF_TYPES.values()})
# Those that Skerry can also write.
FORMATS = MappingProxyType({name: format for name, format in GGUF_FORMATS.items() if name not in _READ_ONLY})
