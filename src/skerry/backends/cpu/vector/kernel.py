"""A native function under construction: its arguments, constants and control flow."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir

from skerry.backends.cpu.vector.memory import Pointer, Variable
from skerry.backends.cpu.vector.types import Type, i64, u8
from skerry.backends.cpu.vector.values import Value

if TYPE_CHECKING:
    from skerry.backends.cpu.vector.instruction_sets import InstructionSet

# Every kernel has this one signature, so any can be called through a table: six words in, one out.
ARGUMENTS = 6
_SIGNATURE = ir.FunctionType(i64.llvm, [i64.llvm] * ARGUMENTS)
SYMBOL = "kernel"
_STACK_BYTES = 128 << 10


class Kernel:
    """A Python `for` unrolls while the kernel is generated; `loop` and `repeat` make loops that run in it."""

    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self._module = ir.Module()
        self._function = ir.Function(self._module, _SIGNATURE, SYMBOL)
        self._function.attributes.add("nounwind")
        self._arguments = iter(self._function.args)
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self._body = self._function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self._exit: Any = None  # of the innermost loop
        self._stack_bytes = 0

    def integer(self) -> Value:
        """Take the next argument as i64."""
        return Value(self, i64, next(self._arguments))

    def pointer(self, element: Type = u8) -> Pointer:
        """Take the next argument as a pointer."""
        return Pointer.at(self.integer(), element)

    def constant(self, type: Type, value: float | Sequence[float]) -> Value:
        """One number for every lane, or a number each."""
        numbers = list(value) if isinstance(value, Sequence) else [value] * type.lanes
        if type.kind != "float":
            half = 1 << (type.bits - 1)
            numbers = [(int(number) + half) % (2 * half) - half for number in numbers]
        if type.lanes == 1:
            return Value(self, type, type.llvm(numbers[0]))
        elements = {number: type[1].llvm(number) for number in set(numbers)}  # shared, so each is formatted once
        return Value(self, type, type.llvm([elements[number] for number in numbers]))

    def table(self, element: Type, values: Sequence[int]) -> Pointer:
        """Constants in memory. Equal tables share it."""
        data = np.array(values, f"<u{element.size}").tobytes()
        name = f"table.{hashlib.sha256(data).hexdigest()}"
        if name not in self._module.globals:
            table = ir.GlobalVariable(self._module, ir.ArrayType(u8.llvm, len(data)), name)
            table.initializer, table.type = table.value_type(bytearray(data)), ir.PointerType()
            table.global_constant, table.linkage, table.align = True, "private", 64
        return Pointer(self, element, self._module.globals[name])

    def variable(self, type: Type, value: float = 0) -> Variable:
        return Variable(self.constant(type, value))

    def scratch(self, element: Type, count: int) -> Pointer:
        """Uninitialised space on the stack, aligned to a cache line."""
        self._stack_bytes += element.size * count
        assert self._stack_bytes <= _STACK_BYTES, "too much for a thread's stack"
        space = self._entry.alloca(element.llvm if count == 1 else ir.ArrayType(element.llvm, count))
        space.align, space.type = 64, ir.PointerType()
        return Pointer(self, element, space)

    @contextmanager
    def loop(self, first: Value | int, stop: Value | int | None = None, step: int = 1) -> Iterator[Value]:
        """Like `for index in range(...)`, with an i64 index and a positive step."""
        start, end = (0, first) if stop is None else (first, stop)
        index = Variable(self._word(start))
        with self.repeat():
            current = index.value
            self.leave_if(current >= self._word(end))
            yield current
            index.value = current + step

    @contextmanager
    def repeat(self) -> Iterator[None]:
        """Like `while True`, until `leave_if`."""
        top, outer = self.builder.append_basic_block(), self._exit
        self._exit = self.builder.append_basic_block()
        self.builder.branch(top)
        self.builder.position_at_end(top)
        yield
        self.builder.branch(top)
        self.builder.position_at_end(self._exit)
        self._exit = outer

    def leave_if(self, condition: Value) -> None:
        """Break out of the innermost loop."""
        rest = self.builder.append_basic_block()
        self.builder.cbranch(condition.llvm, self._exit, rest)
        self.builder.position_at_end(rest)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(condition.llvm, inside, after)
        self.builder.position_at_end(inside)
        yield
        self.builder.branch(after)
        self.builder.position_at_end(after)

    def cases(self, value: Value, choices: Sequence[int]) -> Iterator[int]:
        """Generate a `for` body once for each choice; the one that equals `value` runs."""
        for choice in choices:
            with self.when(value.equals(choice)):
                yield choice

    def give(self, result: Value | int = 0) -> None:
        """Return from the kernel."""
        self.builder.ret(self._word(result).llvm)
        self.builder.position_at_end(self.builder.append_basic_block())

    def call(self, function: Value, *arguments: Value | Pointer | int) -> Value:
        """Call the kernel whose address is `function`."""
        words = [self._word(argument).llvm for argument in arguments]
        words += [i64.llvm(ir.Undefined)] * (ARGUMENTS - len(words))
        callee = self.builder.inttoptr(function.llvm, _SIGNATURE.as_pointer())
        return Value(self, i64, self.builder.call(callee, words))

    def fence(self) -> None:
        """Other threads see this thread's earlier stores before any of its later ones."""
        self.builder.fence("release")

    def intrinsic(self, name: str, result: Type, *arguments: Value | Pointer, void: bool = False) -> Value:
        """For the language and the instruction-set tables. Kernels stay portable by not naming intrinsics."""
        operands = [argument.llvm for argument in arguments]
        signature = ir.FunctionType(ir.VoidType() if void else result.llvm, [operand.type for operand in operands])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return Value(self, result, self.builder.call(function, operands))

    def _word(self, value: Value | Pointer | int) -> Value:
        if isinstance(value, Pointer):
            return value.address
        return value.to(i64) if isinstance(value, Value) else self.constant(i64, value)

    def finish(self) -> str:
        """The kernel as LLVM assembly."""
        self.builder.ret(i64.llvm(0))
        self._entry.branch(self._body)
        return str(self._module)
