"""What differs between processors, one table row each, and the few operations that depend on it."""

import os
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import llvmlite.binding as llvm
from llvmlite import ir

from skerry.backends.cpu.vector.kernel import Kernel
from skerry.backends.cpu.vector.types import i8, i16, i32, u8, u16
from skerry.backends.cpu.vector.values import Value, where
from skerry.errors import SkerryError
from skerry.machine import has_arm_dot_products


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: Literal["x86_64", "aarch64"] | None  # None runs on any
    features: frozenset[str]  # LLVM's names; the processor needs all of them, and kernels use no others
    lanes: Literal[4, 8, 16]  # of 32 bits in a register
    registers: int
    converts_halves: bool = True
    # How bytes multiply: "unsigned" and "signed" weights add four products into an int32 lane; "pairs" adds two
    # products of unsigned weights into an int16 lane, and saturates.
    byte_products: Literal["unsigned", "signed", "pairs"] = "signed"
    byte_dot: str | None = None  # intrinsics; None stands for plain IR
    word_dot: str | None = None
    byte_lookup: str | None = None
    byte_sign: str | None = None  # negates bytes where others are negative; only "pairs" has a use for it
    word_permute: str | None = None  # picks 16-bit lanes out of two registers
    register_constraint: str | None = None

    def dot_bytes(self, total: Value, weights: Value, activations: Value) -> Value:
        """`total` plus the sums of neighbouring products. `total` is int16 for "pairs", and otherwise int32."""
        k, weights, activations = total.k, weights.view(i8), activations.view(i8)
        if self.byte_dot is None:
            low, high = _halves(_dot_halves(weights.view(i16), activations.view(i16)).view(i32))
            return total + low + high
        if self.byte_products == "pairs":
            return self.pin(total + k.intrinsic(self.byte_dot, total.type, weights, activations))
        if self.architecture == "x86_64":  # LLVM before 22 declares these operands as int32, and 22 upgrades them
            weights, activations = weights.view(i32), activations.view(i32)
        return k.intrinsic(self.byte_dot, total.type, total, weights, activations)

    def dot_words(self, total: Value, left: Value, right: Value) -> Value:
        """int32 `total` plus the sums of pairs of int16 products."""
        left, right = left.view(i16), right.view(i16)
        if self.word_dot is None:
            return total + _dot_halves(left.view(i32), right.view(i32))
        if self.byte_products == "pairs":
            return self.pin(total + total.k.intrinsic(self.word_dot, total.type, left, right))
        return total.k.intrinsic(self.word_dot, total.type, total, left.view(i32), right.view(i32))

    @property
    def look_up_wraps(self) -> bool:
        """Whether `look_up` takes indices below 128 modulo 16."""
        return self.architecture == "x86_64"

    def look_up(self, table: tuple[int, ...], indices: Value) -> Value:
        """Bytes from a table of 16."""
        k, indices = indices.k, indices.view(u8)
        if self.byte_lookup and indices.lanes == 4 * self.lanes:
            return k.intrinsic(
                self.byte_lookup, indices.type, k.constant(indices.type, table * (self.lanes // 4)), indices
            )
        choices = [k.constant(indices.type, entry) for entry in table]
        for bit in range(4):
            odd = (indices & 1 << bit).differs(0)
            choices = [where(odd, choices[i + 1], choices[i]) for i in range(0, len(choices), 2)]
        return choices[0]

    def permute_words(self, table: list[int], indices: Value) -> Value:
        """Look a register of uint16 up in a table of 256 or 512, if there is a `word_permute`.

        A permute reaches 64 entries. Four in a row each replace the indices that are theirs, and the higher bits
        choose among those results.
        """
        assert self.word_permute
        k, permute = indices.k, self.word_permute
        registers = k.table(u16, table).cast(indices.type)

        def search(first: int, size: int) -> Value:
            if size > 256:
                half = size // 2
                return where((indices & half).equals(0), search(first, half), search(first + half, half))
            found = indices
            for start in range(0, 256, 64):
                low, high = (registers[(first + start) // indices.lanes + i] for i in range(2))
                found = where((indices & 0xC0).equals(start), k.intrinsic(permute, found.type, low, found, high), found)
            return found

        return search(0, len(table))

    def with_sign(self, x: Value, sign: Value) -> Value:
        """Bytes of `x`, negated where `sign`'s are negative. Only "pairs" needs it, to multiply signed weights."""
        x, sign = x.view(i8), sign.view(i8)
        return x.k.intrinsic(self.byte_sign, x.type, x, sign) if self.byte_sign else where(sign < 0, -x, x)

    def pin(self, register: Value) -> Value:
        """Hide a value from LLVM, which would otherwise turn a chain of integer adds into a tree that spills."""
        if self.register_constraint is None:
            return register
        signature = ir.FunctionType(register.type.llvm, [register.type.llvm])
        pinned = register.k.builder.asm(signature, "", f"={self.register_constraint},0", [register.llvm], True)
        return Value(register.k, register.type, pinned)

    def relax(self, k: Kernel) -> None:
        """Tell the core that this thread is spinning."""
        if self.architecture == "x86_64":
            k.intrinsic("llvm.x86.sse2.pause", u16, void=True)
        elif self.architecture == "aarch64":
            k.intrinsic("llvm.aarch64.hint", u16, k.constant(i32, 1), void=True)


def _halves(x: Value) -> tuple[Value, Value]:
    """The signed halves of each lane. Shifts suit every vector unit, where shuffles do not."""
    half = x.type.bits // 2
    return x << half >> half, x >> half


def _dot_halves(left: Value, right: Value) -> Value:
    (left_low, left_high), (right_low, right_high) = _halves(left), _halves(right)
    return left_low * right_low + left_high * right_high


_AVX2 = frozenset({"avx2", "fma", "f16c", "bmi", "bmi2"})

# Slowest first.
_TABLE = (
    InstructionSet("portable", None, frozenset(), lanes=4, registers=16, converts_halves=False),
    InstructionSet(
        "neon",
        "aarch64",
        frozenset({"neon", "dotprod"}),
        lanes=4,
        registers=32,
        byte_dot="llvm.aarch64.neon.sdot.v4i32.v16i8",
        byte_lookup="llvm.aarch64.neon.tbl1.v16i8",
        register_constraint="w",
    ),
    InstructionSet(
        "avx2",
        "x86_64",
        _AVX2,
        lanes=8,
        registers=16,
        byte_products="pairs",
        byte_dot="llvm.x86.avx2.pmadd.ub.sw",
        word_dot="llvm.x86.avx2.pmadd.wd",
        byte_lookup="llvm.x86.avx2.pshuf.b",
        byte_sign="llvm.x86.avx2.psign.b",
        register_constraint="x",
    ),
    InstructionSet(
        "avxvnni",
        "x86_64",
        _AVX2 | {"avxvnni", "prfchw"},
        lanes=8,
        registers=16,
        byte_products="unsigned",
        byte_dot="llvm.x86.avx512.vpdpbusd.256",
        word_dot="llvm.x86.avx512.vpdpwssd.256",
        byte_lookup="llvm.x86.avx2.pshuf.b",
        register_constraint="x",
    ),
    InstructionSet(
        "avx512",
        "x86_64",
        _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "prfchw"},
        lanes=16,
        registers=32,
        byte_products="unsigned",
        byte_dot="llvm.x86.avx512.vpdpbusd.512",
        word_dot="llvm.x86.avx512.vpdpwssd.512",
        byte_lookup="llvm.x86.avx512.pshuf.b.512",
        word_permute="llvm.x86.avx512.vpermi2var.hi.512",
        register_constraint="v",
    ),
)
INSTRUCTION_SETS = MappingProxyType({isa.name: isa for isa in _TABLE})


def host_architecture() -> str:
    name: str = llvm.get_process_triple().split("-")[0]
    return "aarch64" if name == "arm64" else name


def _host_features() -> set[str]:
    if host_architecture() == "x86_64":
        return {name for name, enabled in llvm.get_host_cpu_features().items() if enabled}
    return {"neon", "dotprod"} if host_architecture() == "aarch64" and has_arm_dot_products() else set()


def runnable() -> list[InstructionSet]:
    """The instruction sets that this processor has, slowest first."""
    present = _host_features()
    return [isa for isa in _TABLE if isa.architecture in (None, host_architecture()) and isa.features <= present]


def best_instruction_set() -> InstructionSet:
    """The fastest that this processor has, up to the one that SKERRY_ISA names."""
    cap = (os.environ.get("SKERRY_ISA") or _TABLE[-1].name).strip().lower()
    if cap not in INSTRUCTION_SETS:
        raise SkerryError(f"SKERRY_ISA is {cap!r}. Set it to one of {', '.join(INSTRUCTION_SETS)}, or unset it.")
    return [isa for isa in runnable() if _TABLE.index(isa) <= _TABLE.index(INSTRUCTION_SETS[cap])][-1]
