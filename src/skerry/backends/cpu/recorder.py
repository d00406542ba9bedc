"""The operations for the CPU. Each computes nothing, and records the kernel calls that will."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from skerry.backends.cpu.descriptor import Descriptor, RowSet, counter
from skerry.backends.cpu.handles import RowPass, Tensor
from skerry.backends.cpu.kernels.activations import Encoding, Floats, encoding_for
from skerry.backends.cpu.kernels.attention import Attend, attend
from skerry.backends.cpu.kernels.embedding import Embed, embed
from skerry.backends.cpu.kernels.matmul import Matmul, Part, matmul
from skerry.backends.cpu.kernels.product import product
from skerry.backends.cpu.kernels.rotation import Rotate, RotationShape, rotate_and_cache
from skerry.backends.cpu.kernels.routing import Route, Sort, most_groups, route, sort_by_expert
from skerry.backends.cpu.kernels.tiles import GROUP, round_up
from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.paged_cache import PagedCache
from skerry.backends.cpu.program import Argument, Arguments, Buffer, Call, HostCall, Program
from skerry.backends.cpu.vector import InstructionSet, compile_kernel
from skerry.ops import Feedforward, Heads, Linear, Norm, Routes, Routing
from skerry.weights import Weight


class Recorder:
    def __init__(self, isa: InstructionSet, step: Descriptor, weights: PackedWeights, cache: PagedCache) -> None:
        self._isa, self._step, self._weights, self._cache = isa, step, weights, cache
        self._calls: list[Call | HostCall | RowPass] = []

    def input(self, width: int) -> Tensor:
        """A tensor that Python fills before each step."""
        x = self._new(self._step.tokens, width)
        self._plain(x).keep()
        return x

    def finish(self, result: Tensor) -> tuple[Program, Buffer]:
        buffer = self._plain(result)
        buffer.keep()
        return Program([call.call(self._isa) if isinstance(call, RowPass) else call for call in self._calls]), buffer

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

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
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

    def outputs(self, x: Tensor) -> Tensor:
        rows = self._step.outputs
        return Tensor(rows, x.width, deferred=RowPass(rows, x.width, self._plain(x), self._step.output_rows))

    def linear(self, x: Tensor, *linears: Linear) -> tuple[Tensor, ...]:
        outputs = tuple(self._new(x.rows, linear.weight.shape[-2]) for linear in linears)
        self._multiply(x, x.rows.in_order, linears, outputs, gated=False)
        return outputs

    def feedforward(self, x: Tensor, feedforward: Feedforward) -> Tensor:
        return self._feedforward(x, x.rows, x.rows.in_order, feedforward)

    def route(self, logits: Tensor, routing: Routing) -> Routes[Tensor]:
        rows = logits.rows
        experts, weights = self._new(rows, routing.active, np.int32), self._new(rows, routing.active)
        arguments = Arguments(
            Route, logits=self._plain(logits), experts=self._plain(experts), weights=self._plain(weights)
        )
        self._calls.append(
            Call(compile_kernel(self._isa, route, routing.experts, routing.active), arguments, rows.count)
        )
        return Routes(routing, experts, weights)

    def experts(self, x: Tensor, routes: Routes[Tensor], experts: Feedforward) -> Tensor:
        total, active = routes.routing.experts, routes.routing.active
        slots = RowSet(x.rows.capacity * active, most_groups(x.rows.capacity, total, active))
        places, slot_tokens = np.zeros((x.rows.capacity, active), np.int32), np.zeros(slots.capacity, np.int32)
        arguments = Arguments(
            Sort,
            tokens=x.rows.count,
            experts=self._plain(routes.experts),
            slots=places,
            slot_tokens=slot_tokens,
            groups=slots.groups,
            group_count=slots.group_count,
            slot_count=slots.count,
        )
        self._calls.append(Call(compile_kernel(self._isa, sort_by_expert, total, active), arguments, counter(1)))
        y = self._feedforward(x, slots, slot_tokens, experts)
        return Tensor(
            x.rows, y.width, deferred=RowPass(x.rows, y.width, self._plain(y), places, self._plain(routes.weights))
        )

    def rotate_and_cache(self, queries: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
        rotated, rotation = self._new(queries.rows, queries.width), heads.rotation
        shape = RotationShape(
            heads.queries // heads.cache.heads,
            heads.cache.head_size,
            len(rotation.frequencies),
            rotation.interleaved,
            heads.query_norm is not None,
            heads.key_norm is not None,
        )
        norms: dict[str, Argument] = {}
        for name, norm in (("query", heads.query_norm), ("key", heads.key_norm)):
            if norm:
                norms |= {f"{name}_norm": norm.weight.floats(), f"{name}_epsilon": norm.epsilon}
        arguments = Arguments(
            Rotate,
            queries=self._plain(queries),
            keys_in=self._plain(keys),
            values=self._plain(values),
            output=self._plain(rotated),
            turns=self._step.turns(rotation),
            **norms,
            **self._cache.slots(heads.cache),
        )
        kernel = compile_kernel(self._isa, rotate_and_cache, shape)
        self._calls.append(Call(kernel, arguments, self._step.span_count, heads.cache.heads))
        return rotated

    def attend(self, queries: Tensor, heads: Heads) -> Tensor:
        output, step = self._new(queries.rows, queries.width), self._step
        arguments = Arguments(
            Attend,
            queries=self._plain(queries),
            output=self._plain(output),
            score_scale=heads.score_scale,
            sections=step.sections,
            partials=self._cache.partials,
            arrivals=self._cache.arrivals,
            **self._cache.slots(heads.cache),
        )
        group = heads.queries // heads.cache.heads
        kernel = compile_kernel(self._isa, attend, group, heads.cache.head_size, step.span_tokens)
        self._calls.append(Call(kernel, arguments, step.span_sections, heads.cache.heads))
        return output

    def on_host(self, x: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        source = self._plain(x)
        result = self._new(x.rows, x.width, source.dtype)
        target = self._plain(result)

        def run() -> None:
            target.array(x.width)[:] = function(source.array(x.width).copy())

        self._calls.append(HostCall(run, (source, target)))
        return result

    def _new(self, rows: RowSet, width: int, dtype: type[np.generic] = np.float32) -> Tensor:
        """Kernels write whole panels and tiles, so rows have room for the last."""
        return Tensor(rows, width, Buffer(rows, 4 * round_up(width, GROUP), dtype))

    def _reading(self, x: Tensor) -> RowPass:
        return RowPass(x.rows, x.width, self._plain(x), x.rows.in_order)

    def _record(self, row_pass: RowPass) -> RowPass:
        sums = row_pass.residual is not None or row_pass.mix_weights is not None
        recorded = replace(row_pass, sum=self._new(row_pass.rows, row_pass.width).buffer if sums else None, encoded={})
        self._calls.append(recorded)
        return recorded

    def _encoder(self, x: Tensor) -> RowPass:
        if x.encoder is None:
            x.encoder = self._record(x.deferred or self._reading(x))
            x.buffer = x.buffer or x.encoder.sum
        return x.encoder

    def _plain(self, x: Tensor) -> Buffer:
        return x.buffer or self._encoded(x, Floats())

    def _encoded(self, x: Tensor, encoding: Encoding) -> Buffer:
        return self._encoder(x).encode(encoding)

    def _feedforward(self, x: Tensor, rows: RowSet, input_rows: np.ndarray, feedforward: Feedforward) -> Tensor:
        hidden = self._new(rows, feedforward.gate.weight.shape[-2])
        self._multiply(x, input_rows, (feedforward.gate, feedforward.up), (hidden, hidden), gated=True)
        return self.linear(hidden, feedforward.down)[0]

    def _multiply(
        self, x: Tensor, input_rows: np.ndarray, linears: Sequence[Linear], outputs: Sequence[Tensor], gated: bool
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
