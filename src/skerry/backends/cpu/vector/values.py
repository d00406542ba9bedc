"""Scalars and vectors in registers, with NumPy's operators.

Python numbers take the other operand's type and scalars broadcast; nothing else converts by itself. Float
arithmetic is never reordered, so a kernel's result depends only on what it says.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from llvmlite import ir

from skerry.backends.cpu.vector.types import Type, boolean, i32, i64

if TYPE_CHECKING:
    from skerry.backends.cpu.vector.kernel import Kernel

Operand: TypeAlias = "Value | float"


def _operator(
    signed: str | None, unsigned: str | None, floating: str | None, reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = unify(other, self) if reflected else unify(self, other)
        name = {"signed": signed, "unsigned": unsigned, "float": floating}[left.type.kind]
        if name is None:
            raise TypeError(f"this operator does not apply to {left.type}")
        return Value(self.k, left.type, getattr(self.k.builder, name)(left.llvm, right.llvm))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = unify(self, other)
        name = {"signed": "icmp_signed", "unsigned": "icmp_unsigned", "float": "fcmp_ordered"}[left.type.kind]
        return Value(self.k, boolean[left.lanes], getattr(self.k.builder, name)(symbol, left.llvm, right.llvm))

    return apply


class Value:
    def __init__(self, k: Kernel, type: Type, llvm: Any) -> None:
        self.k, self.type, self.llvm = k, type, llvm

    __add__ = __radd__ = _operator("add", "add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "sub", "fsub"), _operator("sub", "sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator(None, None, "fdiv"), _operator(None, None, "fdiv", reflected=True)
    __floordiv__ = _operator("sdiv", "udiv", None)  # rounds toward zero
    __mod__ = _operator("srem", "urem", None)
    __and__ = __rand__ = _operator("and_", "and_", None)
    __or__ = __ror__ = _operator("or_", "or_", None)
    __xor__ = _operator("xor", "xor", None)
    __lshift__, __rshift__ = _operator("shl", "shl", None), _operator("ashr", "lshr", None)
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")  # all comparisons with NaN are false

    def __neg__(self) -> Value:
        return Value(self.k, self.type, self.k.builder.fneg(self.llvm)) if self.type.kind == "float" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.type.kind != "float":
            return where(self < 0, -self, self)
        return self.k.intrinsic(f"llvm.fabs.{self.type.suffix}", self.type, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is unknown while it is generated; use `k.when` or `where`")

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def to(self, element: Type) -> Value:
        """Convert each lane as C would. For float16 use `to_half` and `from_half`, which every processor can run."""
        source, target = self.type, element[self.lanes]
        if source.kind == "float" and target.kind == "float":
            name = "fpext" if target.bits > source.bits else "fptrunc"
        elif source.kind == "float":
            name = "fptosi" if target.kind == "signed" else "fptoui"
        elif target.kind == "float":
            name = "sitofp" if source.kind == "signed" else "uitofp"
        else:
            name = "trunc" if target.bits < source.bits else "sext" if source.kind == "signed" else "zext"
        return Value(self.k, target, getattr(self.k.builder, name)(self.llvm, target.llvm))

    def view(self, element: Type) -> Value:
        """The same bits as lanes of another type."""
        target = element[self.type.bits * self.lanes // element.bits]
        return Value(self.k, target, self.k.builder.bitcast(self.llvm, target.llvm))

    def splat(self, lanes: int) -> Value:
        return self if lanes == self.lanes else self.take([0] * lanes)

    def take(self, indices: Iterable[int], other: Value | None = None) -> Value:
        """Lanes by constant index. `other`'s lanes are numbered after this value's."""
        picks = list(indices)
        first = self._as_vector()
        second = first if other is None else other._as_vector()
        result = self.k.builder.shuffle_vector(first, second, ir.VectorType(i32.llvm, len(picks))(picks))
        if len(picks) == 1:
            result = self.k.builder.extract_element(result, i32.llvm(0))
        return Value(self.k, self.type[len(picks)], result)

    def _as_vector(self) -> Any:
        if self.lanes > 1:
            return self.llvm
        return self.k.builder.insert_element(ir.VectorType(self.type.llvm, 1)(None), self.llvm, i32.llvm(0))

    def __getitem__(self, index: int | slice) -> Value:
        picks = range(self.lanes)[index]
        return self.take([picks] if isinstance(picks, int) else picks)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Fold the lanes into a scalar, always in the same order."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        folded = combine(self[:half], self[half : 2 * half]).reduce(combine)
        return combine(folded, self[-1]) if self.lanes % 2 else folded

    def sum(self) -> Value:
        return self.reduce(lambda left, right: left + right)

    def max(self) -> Value:
        return self.reduce(maximum)

    def min(self) -> Value:
        return self.reduce(minimum)


def unify(*operands: Operand) -> list[Value]:
    """The operands as values of one type."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    widest = max(values, key=lambda value: value.lanes)
    if any(value.type not in (widest.type, widest.type[1]) for value in values):
        raise TypeError(f"operands differ in type: {[value.type for value in values]}")
    return [
        operand.splat(widest.lanes) if isinstance(operand, Value) else widest.k.constant(widest.type, operand)
        for operand in operands
    ]


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    """If both choices are Python numbers they are taken as i64."""
    if not isinstance(chosen, Value) and not isinstance(otherwise, Value):
        chosen = condition.k.constant(i64, chosen)
    left, right = unify(chosen, otherwise)
    if condition.lanes > 1:
        left, right = left.splat(condition.lanes), right.splat(condition.lanes)
    return Value(left.k, left.type, left.k.builder.select(condition.llvm, left.llvm, right.llvm))


def maximum(left: Operand, right: Operand) -> Value:
    """Gives `right` if either is NaN."""
    first, second = unify(left, right)
    return where(first > second, first, second)


def minimum(left: Operand, right: Operand) -> Value:
    """Gives `right` if either is NaN."""
    first, second = unify(left, right)
    return where(first < second, first, second)


def concatenate(parts: Sequence[Value]) -> Value:
    """Join a power-of-two number of values of one type."""
    if len(parts) == 1:
        return parts[0]
    left, right = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return left.take(range(2 * left.lanes), right)
