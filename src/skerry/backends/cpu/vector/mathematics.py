"""Elementary functions on float32 lanes. None calls the C library, and each lane's result is its own affair."""

import math

from skerry.backends.cpu.vector.types import f16, f32, i32, u16, u32
from skerry.backends.cpu.vector.values import Operand, Value, maximum, minimum, unify, where

HALF_MAX = 65504.0
LOG2_E = 1 / math.log(2)
_ROUNDER = 1.5 * 2**23  # adding it leaves no bits for a fraction


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    """left * right + addend, in one rounding where the processor can."""
    operands = unify(left, right, addend)
    return operands[0].k.intrinsic(f"llvm.fmuladd.{operands[0].type.suffix}", operands[0].type, *operands)


def sqrt(x: Value) -> Value:
    return x.k.intrinsic(f"llvm.sqrt.{x.type.suffix}", x.type, x)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    """NaN stays NaN."""
    return minimum(high, maximum(low, x))


def rint(x: Value) -> Value:
    """The nearest whole number, ties to even, for magnitudes under 2²²."""
    return x + _ROUNDER - _ROUNDER


def nearest_int(x: Value) -> Value:
    """`rint` as int32."""
    return (x + _ROUNDER).view(i32) - x.k.constant(f32, _ROUNDER).view(i32)


def exp(x: Value) -> Value:
    """Within 3e-7 of the true value. Exactly 1 at 0, exactly 0 below -88, and constant above 88."""
    x = clip(x, -88.0, 88.0)
    shifted = fma(x, LOG2_E, _ROUNDER + 127)  # its low bits are now the result's biased exponent
    power = shifted - (_ROUNDER + 127)
    rest = fma(power, 2.12194440e-4, fma(power, -0.693359375, x))  # ln 2 in two parts, the first exact
    series = fma(rest, 1 / 720, 1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, coefficient)
    return series * (shifted.view(u32) << 23).view(f32)


def exp2(x: Value) -> Value:
    """2ˣ to within 3e-7, in half of `exp`'s multiplications. Exactly 1 at 0, exactly 0 from -127 down."""
    x = clip(x, -127.0, 127.0)
    shifted = x + (_ROUNDER + 127)
    rest = x - (shifted - (_ROUNDER + 127))
    series = fma(rest, 0.00132647272, 0.00967151281)  # fitted for the least relative error between ±½
    for coefficient in (0.0555073374, 0.240222421, 0.693146978, 1.0):
        series = fma(series, rest, coefficient)
    return series * (shifted.view(u32) << 23).view(f32)


def from_half(bits: Value) -> Value:
    """float16, held as uint16, to float32."""
    if bits.k.isa.converts_halves:
        return bits.view(f16).to(f32)
    wide = bits.to(u32)
    magnitude = (wide & 0x7FFF) << 13
    rebiased = (magnitude.view(f32) * 2.0**112).view(u32)
    return (where(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, rebiased) | (wide & 0x8000) << 16).view(f32)


def to_half(x: Value) -> Value:
    """The nearest finite float16, held as uint16."""
    x = clip(x, -HALF_MAX, HALF_MAX)
    if x.k.isa.converts_halves:
        return x.to(f16).view(u16)
    magnitude = abs(x).view(u32)
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = (abs(x) + 0.5).view(u32) - 0x3F000000  # at 0.5 a float32's last bit is worth 2⁻²⁴
    half = where(magnitude < 113 << 23, subnormal, where(magnitude > 0x7F800000, 0x7E00, normal))
    return (half | x.view(u32) >> 16 & 0x8000).to(u16)


def from_bfloat(bits: Value) -> Value:
    """bfloat16, held as uint16, to float32."""
    return (bits.to(u32) << 16).view(f32)
