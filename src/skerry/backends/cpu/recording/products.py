"""Records the operations that read a matrix."""

from collections.abc import Sequence

import numpy as np

from skerry.backends.cpu.descriptor import RowSet
from skerry.backends.cpu.kernels.activations import TokenBytes, encoding_for
from skerry.backends.cpu.kernels.embedding import Embed, embed
from skerry.backends.cpu.kernels.matmul import Matmul, Part, Variant, locate_weights, matmul
from skerry.backends.cpu.kernels.preparation import ITEMS_PER_GROUP, MatrixInput, Preparation, Prepare, prepare
from skerry.backends.cpu.kernels.product import product
from skerry.backends.cpu.kernels.tiles import Strip, column_order, reorders
from skerry.backends.cpu.packing import Packed
from skerry.backends.cpu.program import Argument, Arguments, Buffer, Call
from skerry.backends.cpu.recording.handles import RowPass, Tensor
from skerry.backends.cpu.recording.labels import product_label
from skerry.backends.cpu.recording.tape import Tape
from skerry.backends.cpu.vector import compile_kernel
from skerry.formats import GroupedFormat, InputRounding
from skerry.ops import Activation, Feedforward, Linear
from skerry.weights import Weight

_ITEMS_PER_THREAD = 2  # the fewest in a full step for which tokens stay in large groups


class ProductRecorder(Tape):
    def embed(self, table: Weight, scale: float) -> Tensor:
        packed, tokens = self._weights.plan(table), self._step.tokens
        x, (shape,), format = self._new(tokens, table.shape[1]), packed.shapes, table.format
        order: Argument = 0
        if isinstance(format, GroupedFormat) and isinstance(shape.layout, Strip):
            order = column_order(format, shape.layout)
        arguments = Arguments(
            Embed,
            ids=self._step.ids,
            matrix=packed.matrices,
            panel_bytes=shape.size,
            tiles=shape.tiles,
            order=order,
            scale=scale,
            output=self._plain(x),
        )
        self._calls.append(Call(compile_kernel(self._isa, embed, shape.layout), arguments, tokens.count))
        return x

    def linear(self, x: Tensor, *linears: Linear) -> tuple[Tensor, ...]:
        outputs = tuple(self._new(x.rows, linear.weight.shape[-2]) for linear in linears)
        self._multiply(x, x.rows.in_order, linears, outputs, None)
        return outputs

    def feedforward(self, x: Tensor, feedforward: Feedforward) -> Tensor:
        if feedforward not in self.for_outputs:
            return self._feedforward(x, x.rows, x.rows.in_order, feedforward)
        y = self._feedforward(x, self._step.outputs, self._step.output_rows, feedforward)
        return Tensor(x.rows, y.width, deferred=RowPass(x.rows, y.width, self._plain(y), self._step.output_places))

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
        rows, parts = outputs[0].rows, [self._part(x, input_rows, *pair) for pair in zip(linears, outputs, strict=True)]
        panels = self._weights.fuse([linear.weight for linear in (linears[:1] if gated else linears)])
        groups, count = rows.groups, rows.group_count
        if rows is self._step.tokens and panels * (len(groups) - 1) < _ITEMS_PER_THREAD * self._step.threads:
            groups, count = rows.bundles, rows.bundle_count
        arguments = Arguments(
            Matmul, parts=parts, panels=panels, groups=groups, group_count=count, nodes=self._weights.nodes
        )
        label = product_label([self._weights.plan(linear.weight) for linear in linears], rows, self._isa)
        kernel, locate = compile_kernel(self._isa, matmul, gated), compile_kernel(self._isa, locate_weights)
        self._calls.append(Call(kernel, arguments, count, panels, label, locate, foreseen=x.rows is rows))

    def _part(self, x: Tensor, input_rows: np.ndarray, linear: Linear, output: Tensor) -> Arguments:
        packed = self._weights.plan(linear.weight)
        bias: Argument = 0
        if linear.bias:
            biases = linear.bias.floats().reshape(-1, output.width)
            bias = np.pad(biases, ((0, 0), (0, -output.width % packed.panel_rows)))
        return Arguments(
            Part,
            matrices=packed.matrices,
            variants=[self._variant(x, input_rows, packed, place, output.rows) for place in range(len(packed.shapes))],
            variant_of=packed.shape_of,
            panels=packed.panels,
            bias=bias,
            scale=linear.scale,
            output=self._plain(output),
        )

    def _variant(self, x: Tensor, input_rows: np.ndarray, packed: Packed, place: int, rows: RowSet) -> Arguments:
        shape = packed.shapes[place]
        layout, encoding = shape.layout, encoding_for(shape.layout, self._isa)
        formats = _grouped_formats(packed, place) if isinstance(layout, Strip) else []
        moves = isinstance(layout, Strip) and any(format and reorders(format, layout) for format in formats)
        if moves or isinstance(encoding, TokenBytes):
            assert isinstance(layout, Strip)
            preparation = Preparation(x.width, shape.tiles * layout.columns if moves else None, encoding)
            encoded, stage = Buffer(rows, shape.tiles * encoding.size), compile_kernel(self._isa, prepare, preparation)
            arguments = Arguments(
                Prepare,
                groups=rows.groups,
                matrices=[_matrix_input(format, layout, moves) for format in formats],
                source=self._plain(x),
                source_rows=input_rows,
                target=encoded,
            )
            self._calls.append(Call(stage, arguments, rows.group_count, ITEMS_PER_GROUP))
            input_rows = rows.in_order
        else:
            encoded = self._encoded(x, encoding)
        return Arguments(
            Variant,
            product=compile_kernel(self._isa, product, layout).address,
            panel_bytes=shape.size,
            tiles=shape.tiles,
            input=encoded,
            input_rows=input_rows,
        )


def _grouped_formats(packed: Packed, place: int) -> list[GroupedFormat | None]:
    """Each expert's format if its panels have the shape at `place`."""
    parts, experts = packed.weight.parts, len(packed.matrices)
    formats = [parts[expert * len(parts) // experts].format for expert in range(experts)]
    return [
        format if own == place and isinstance(format, GroupedFormat) else None
        for format, own in zip(formats, packed.shape_of.tolist(), strict=True)
    ]


def _matrix_input(format: GroupedFormat | None, strip: Strip, moves: bool) -> Arguments:
    if format is None:
        return Arguments(MatrixInput)
    rounding = format.input_rounding or InputRounding()
    scale, zero = rounding.static() if rounding.static else (0, 0)
    order = column_order(format, strip) if moves else 0
    return Arguments(MatrixInput, wanted=1, order=order, scale=scale, zero=zero, symmetric=rounding.symmetric)
