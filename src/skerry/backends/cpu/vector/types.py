"""The vector language's types. Unlike LLVM's, they know their sign."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from llvmlite import ir


@dataclass(frozen=True)
class Type:
    kind: Literal["signed", "unsigned", "float"]
    bits: int
    lanes: int = 1  # any count will do; LLVM splits or widens it to fit the registers

    def __getitem__(self, lanes: int) -> "Type":
        """`f32[16]` is a vector of sixteen."""
        return replace(self, lanes=lanes)

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def llvm(self) -> Any:
        element = {16: ir.HalfType, 32: ir.FloatType}[self.bits]() if self.kind == "float" else ir.IntType(self.bits)
        return element if self.lanes == 1 else ir.VectorType(element, self.lanes)

    @property
    def suffix(self) -> str:
        """How the names of LLVM's overloaded intrinsics spell this type."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + ("f" if self.kind == "float" else "i") + str(self.bits)


boolean = Type("unsigned", 1)
i8, i16, i32, i64 = (Type("signed", bits) for bits in (8, 16, 32, 64))
u8, u16, u32 = (Type("unsigned", bits) for bits in (8, 16, 32))
f16, f32 = Type("float", 16), Type("float", 32)
