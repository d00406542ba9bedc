"""Records the recurrent operations, and reserves their state."""

from collections.abc import Mapping, Sequence

import numpy as np

from skerry.backends.cpu.clock import Label
from skerry.backends.cpu.kernels.convolution import BAND, Convolve, convolve
from skerry.backends.cpu.kernels.delta_rule import Delta, DeltaShape, HeadInputs, delta_rule, strip_columns
from skerry.backends.cpu.kernels.slots import Recurrent
from skerry.backends.cpu.kernels.tiles import round_up
from skerry.backends.cpu.program import Argument, Arguments, Buffer, Call
from skerry.backends.cpu.recording.handles import RowPass, Tensor
from skerry.backends.cpu.recording.labels import recurrent_label
from skerry.backends.cpu.recording.tape import Tape
from skerry.backends.cpu.vector import Native, compile_kernel
from skerry.cache.state import RecurrentState
from skerry.machine import reserve
from skerry.ops import Convolution, DeltaRule

_LARGE_STATE = 1 << 20  # from here on, huge pages commit little that a slot does not use


class RecurrentRecorder(Tape):
    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        return self._recur(
            compile_kernel(self._isa, convolve, x.width, convolution.taps),
            Convolve,
            {"x": x},
            x.width,
            -(-x.width // BAND),
            recurrent_label(convolution.state, self._step, convolution.weight.size),
            weights=np.ascontiguousarray(convolution.weight.floats().reshape(x.width, convolution.taps).T),
            dilation=convolution.dilation,
            **self._reserve(convolution.state),
        )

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
        return self._recur(
            compile_kernel(self._isa, delta_rule, DeltaShape(key_size, value_size, rule.decays_by_row)),
            Delta,
            {"queries": queries, "keys": keys, "values": values, "decays": decays, "strengths": strengths},
            heads * value_size,
            heads * parts,
            recurrent_label(rule.state, self._step, 4 * heads * key_size * value_size),
            heads=np.array(table),
            decay_bias=rule.decay_bias.floats(),
            parts=parts,
            **self._reserve(rule.state),
        )

    def _recur(
        self,
        kernel: Native,
        record: type[Recurrent],
        inputs: Mapping[str, Tensor],
        width: int,
        items: int,
        label: Label,
        **slots: Argument,
    ) -> Tensor:
        """The step's call leaves drafts out of the state. The same kernel later takes those that were right."""
        step = self._step
        aside = {x: self._drafted_rows(x) for x in dict.fromkeys(inputs.values())}
        output, unused = self._new(step.tokens, width), self._new(step.drafts, width)
        for calls, buffers, result, runs, count in (
            (self._calls, {x: self._plain(x) for x in aside}, output, step.runs, step.run_count),
            (self.replays, aside, unused, step.kept_runs, step.kept_run_count),
        ):
            named = {name: buffers[x] for name, x in inputs.items()}
            arguments = Arguments(record, output=self._plain(result), runs=runs, run_count=count, **named, **slots)
            calls.append(Call(kernel, arguments, count, items, label))
        return output

    def _drafted_rows(self, x: Tensor) -> Buffer:
        rows = self._step.drafts
        copy = self._plain(
            Tensor(rows, x.width, deferred=RowPass(rows, x.width, self._plain(x), self._step.draft_rows))
        )
        copy.keep()
        return copy

    def _reserve(self, state: RecurrentState) -> dict[str, Argument]:
        """The state's slots of a `Recurrent` record. Memory is committed as sequences first use it."""
        step, size = self._step, round_up(state.bytes_per_sequence, 64)
        states = reserve(step.slots * size, huge_pages=size >= _LARGE_STATE)
        self.states.append(states.reshape(step.slots, size))
        return {"states": states, "slot_bytes": size}
