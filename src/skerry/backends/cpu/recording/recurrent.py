"""Records the recurrent operations, and reserves their state."""

from collections.abc import Sequence

import numpy as np

from skerry.backends.cpu.kernels.convolution import BAND, Convolve, convolve
from skerry.backends.cpu.kernels.delta_rule import Delta, DeltaShape, HeadInputs, delta_rule, strip_columns
from skerry.backends.cpu.kernels.tiles import round_up
from skerry.backends.cpu.program import Argument, Arguments, Call
from skerry.backends.cpu.recording.handles import Tensor
from skerry.backends.cpu.recording.labels import recurrent_label
from skerry.backends.cpu.recording.tape import Tape
from skerry.backends.cpu.vector import compile_kernel
from skerry.cache.state import RecurrentState
from skerry.machine import reserve
from skerry.ops import Convolution, DeltaRule

_LARGE_STATE = 1 << 20  # from here on, huge pages commit little that a slot does not use


class RecurrentRecorder(Tape):
    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        output = self._new(x.rows, x.width)
        arguments = Arguments(
            Convolve,
            x=self._plain(x),
            output=self._plain(output),
            weights=np.ascontiguousarray(convolution.weight.floats().reshape(x.width, convolution.taps).T),
            dilation=convolution.dilation,
            **self._reserve(convolution.state),
        )
        kernel = compile_kernel(self._isa, convolve, x.width, convolution.taps)
        label = recurrent_label(convolution.state, self._step, convolution.weight.size)
        self._calls.append(Call(kernel, arguments, self._step.run_count, -(-x.width // BAND), label))
        return output

    def delta_rule(self, inputs: Sequence[Tensor], decays: Tensor, strengths: Tensor, rule: DeltaRule) -> Tensor:
        heads, key_size, value_size = rule.state.shape
        joined = len(inputs) == 1
        queries, keys, values = [*inputs] * 3 if joined else inputs
        first_key, first_value = (rule.widths[0], sum(rule.widths[:2])) if joined else (0, 0)
        table = [
            HeadInputs.pack(
                query=rule.key_head(head) * key_size,
                key=first_key + rule.key_head(head) * key_size,
                value=first_value + head * value_size,
                rate=rate,
            )
            for head, rate in enumerate(rule.rate.floats().ravel())
        ]
        # Each part prepares the head's tokens for itself, so a head is cut only where threads would go short.
        parts = min(-(-2 * self._step.threads // heads), -(-value_size // strip_columns(self._isa)))
        output = self._new(values.rows, heads * value_size)
        arguments = Arguments(
            Delta,
            queries=self._plain(queries),
            keys=self._plain(keys),
            values=self._plain(values),
            decays=self._plain(decays),
            strengths=self._plain(strengths),
            output=self._plain(output),
            heads=np.array(table),
            decay_bias=rule.decay_bias.floats(),
            parts=parts,
            **self._reserve(rule.state),
        )
        kernel = compile_kernel(self._isa, delta_rule, DeltaShape(key_size, value_size, rule.decays_by_row))
        label = recurrent_label(rule.state, self._step, 4 * heads * key_size * value_size)
        self._calls.append(Call(kernel, arguments, self._step.run_count, heads * parts, label))
        return output

    def _reserve(self, state: RecurrentState) -> dict[str, Argument]:
        """The slots of a `Recurrent` record. Memory is committed as sequences first use it."""
        step, size = self._step, round_up(state.bytes_per_sequence, 64)
        states = reserve(step.slots * size, huge_pages=size >= _LARGE_STATE)
        self.states.append(states.reshape(step.slots, size))
        return {"runs": step.runs, "run_count": step.run_count, "states": states, "slot_bytes": size}
