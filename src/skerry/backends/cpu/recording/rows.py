"""Records the operations on each token's own row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np

from skerry.backends.cpu.kernels.pointwise import Pointwise, gate, grouped_norm, pick_channels
from skerry.backends.cpu.program import Argument, Arguments, Call, HostCall
from skerry.backends.cpu.recording.handles import RowPass, Tensor
from skerry.backends.cpu.recording.tape import Tape
from skerry.backends.cpu.vector import Native, compile_kernel
from skerry.ops import Norm


class RowRecorder(Tape):
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.group:
            kernel = compile_kernel(self._isa, grouped_norm, x.width, norm.group, norm.weight.size)
            return self._pointwise(kernel, x, x.width, gain=norm.weight.floats(), epsilon=norm.epsilon)
        row_pass = self._encoder(x)
        if row_pass.norm or row_pass.encoded:
            row_pass = self._record(self._reading(x))
        else:
            x.encoder = None  # the pass now ends in the normed tensor
        row_pass.norm = norm
        return Tensor(x.rows, x.width, encoder=row_pass)

    def add(self, x: Tensor, branch: Tensor, scale: float) -> Tensor:
        residual = self._plain(x)
        row_pass = self._record(
            replace(branch.deferred or self._reading(branch), residual=residual, source_scale=scale)
        )
        return Tensor(x.rows, x.width, buffer=row_pass.sum, encoder=row_pass)

    def gate(self, x: Tensor, gates: Tensor, function: Literal["sigmoid", "silu"]) -> Tensor:
        kernel = compile_kernel(self._isa, gate, x.width, gates.width, function)
        return self._pointwise(kernel, x, x.width, gates=self._plain(gates))

    def split(self, x: Tensor, *widths: int) -> tuple[Tensor, ...]:
        period = sum(widths)
        runs = x.width // period
        return tuple(
            self._pointwise(
                compile_kernel(self._isa, pick_channels, sum(widths[:i]), width, period, runs), x, width * runs
            )
            for i, width in enumerate(widths)
        )

    def outputs(self, x: Tensor) -> Tensor:
        rows = self._step.outputs
        return Tensor(rows, x.width, deferred=RowPass(rows, x.width, self._plain(x), self._step.output_rows))

    def on_host(self, x: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        source = self._plain(x)
        result = self._new(x.rows, x.width, source.dtype)
        target = self._plain(result)

        def run() -> None:
            target.array(x.width)[:] = function(source.array(x.width).copy())

        self._calls.append(HostCall(run, (source, target)))
        return result

    def _pointwise(self, kernel: Native, x: Tensor, width: int, **slots: Argument) -> Tensor:
        output = self._new(x.rows, width)
        arguments = Arguments(Pointwise, x=self._plain(x), output=self._plain(output), **slots)
        self._calls.append(Call(kernel, arguments, x.rows.count))
        return output
