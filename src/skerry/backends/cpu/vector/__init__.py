"""A small typed vector language. A kernel is a Python function of a `Kernel` that reads like NumPy on registers.

def scale(k: Kernel, factor: float) -> None:          # parameters are constants of the generated code
    x, count = k.pointer(f32), k.integer()            # arguments come with each call
    with k.loop(0, count, k.isa.lanes) as i:
        (x + i).store((x + i).load(k.isa.lanes) * factor)

compile_kernel(best_instruction_set(), scale, 2.0)(array, len(array))
"""

from skerry.backends.cpu.vector.compiler import Native, compile_kernel, object_code
from skerry.backends.cpu.vector.instruction_sets import INSTRUCTION_SETS, InstructionSet, best_instruction_set, runnable
from skerry.backends.cpu.vector.kernel import Kernel
from skerry.backends.cpu.vector.mathematics import (
    LOG2_E,
    clip,
    exp,
    exp2,
    fma,
    from_bfloat,
    from_half,
    nearest_int,
    rint,
    sqrt,
    to_half,
)
from skerry.backends.cpu.vector.memory import (
    LINE_BYTES,
    Pointer,
    Record,
    Strided,
    Variable,
    address,
    integer,
    real,
    strided,
)
from skerry.backends.cpu.vector.types import Type, boolean, f32, i8, i16, i32, i64, u8, u16, u32
from skerry.backends.cpu.vector.values import Value, concatenate, maximum, minimum, where

__all__ = [
    "INSTRUCTION_SETS", "LINE_BYTES", "LOG2_E", "InstructionSet", "Kernel", "Native", "Pointer", "Record", "Strided",
    "Type", "Value", "Variable", "address", "best_instruction_set", "boolean", "clip", "compile_kernel", "concatenate",
    "exp", "exp2", "f32", "fma", "from_bfloat", "from_half", "i8", "i16", "i32", "i64", "integer", "maximum", "minimum",
    "nearest_int", "object_code", "real", "rint", "runnable", "sqrt", "strided", "to_half", "u8", "u16", "u32", "where",
]  # fmt: skip
