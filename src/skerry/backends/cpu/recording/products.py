"""Records the operations that read a matrix."""

from collections.abc import Sequence

import numpy as np

from skerry.backends.cpu.descriptor import RowSet
from skerry.backends.cpu.kernels.activations import encoding_for
from skerry.backends.cpu.kernels.embedding import Embed, embed
from skerry.backends.cpu.kernels.matmul import Matmul, Part, matmul
from skerry.backends.cpu.kernels.product import product
from skerry.backends.cpu.program import Argument, Arguments, Call
from skerry.backends.cpu.recording.handles import Tensor
from skerry.backends.cpu.recording.tape import Tape
from skerry.backends.cpu.vector import compile_kernel
from skerry.ops import Activation, Feedforward, Linear
from skerry.weights import Weight


class ProductRecorder(Tape):
    def embed(self, table: Weight, scale: float) -> Tensor:
        packed, tokens = self._weights.plan(table), self._step.tokens
        x = self._new(tokens, table.shape[1])
        arguments = Arguments(
            Embed,
            ids=self._step.ids,
            matrix=packed.matrices,
            panel_bytes=packed.panel_bytes,
            tiles=packed.tiles,
            scale=scale,
            output=self._plain(x),
        )
        self._calls.append(Call(compile_kernel(self._isa, embed, table.format), arguments, tokens.count))
        return x

    def linear(self, x: Tensor, *linears: Linear) -> tuple[Tensor, ...]:
        outputs = tuple(self._new(x.rows, linear.weight.shape[-2]) for linear in linears)
        self._multiply(x, x.rows.in_order, linears, outputs, None)
        return outputs

    def feedforward(self, x: Tensor, feedforward: Feedforward) -> Tensor:
        return self._feedforward(x, x.rows, x.rows.in_order, feedforward)

    def _feedforward(self, x: Tensor, rows: RowSet, input_rows: np.ndarray, feedforward: Feedforward) -> Tensor:
        hidden = self._new(rows, feedforward.gate.weight.shape[-2])
        self._multiply(x, input_rows, (feedforward.gate, feedforward.up), (hidden, hidden), feedforward.activation)
        return self.linear(hidden, feedforward.down)[0]

    def _multiply(
        self,
        x: Tensor,
        input_rows: np.ndarray,
        linears: Sequence[Linear],
        outputs: Sequence[Tensor],
        gated: Activation | None,
    ) -> None:
        rows, parts = outputs[0].rows, [self._part(x, *pair) for pair in zip(linears, outputs, strict=True)]
        panels = sum(self._weights.plan(linear.weight).panels for linear in (linears[:1] if gated else linears))
        arguments = Arguments(Matmul, parts=parts, panels=panels, groups=rows.groups, input_rows=input_rows)
        self._calls.append(Call(compile_kernel(self._isa, matmul, gated), arguments, rows.group_count, panels))

    def _part(self, x: Tensor, linear: Linear, output: Tensor) -> Arguments:
        packed, format = self._weights.plan(linear.weight), linear.weight.format
        bias: Argument = 0
        if linear.bias:
            biases = linear.bias.floats().reshape(-1, output.width)
            bias = np.pad(biases, ((0, 0), (0, -output.width % packed.panel_rows)))
        return Arguments(
            Part,
            product=compile_kernel(self._isa, product, format).address,
            matrices=packed.matrices,
            panels=packed.panels,
            panel_bytes=packed.panel_bytes,
            tiles=packed.tiles,
            bias=bias,
            scale=linear.scale,
            input=self._encoded(x, encoding_for(format, self._isa)),
            output=self._plain(output),
        )
