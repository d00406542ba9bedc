"""Choices for IQ2 and IQ3, whose columns are rounded eight at a time, and the words that note them."""

from collections.abc import Callable, Sequence

from skerry.backends.cpu.vector import Pointer, Value, f32, fma, from_half, to_half, u32
from skerry.formats import GridFormat
from skerry.quantization.encoder.run_search import choose_scale, fit_steps, run_step
from skerry.quantization.encoder.runs import RUN, nearest_run, run_levels
from skerry.quantization.rounding.feedback import Feedback

SCALE, D, RUNS = range(3)  # places among a sub-block's notes


class RunChoices:
    """Chooses for one block, whose columns' best values and pivots it is made from."""

    def __init__(self, format: GridFormat, values: Pointer, pivots: Pointer, feedback: Feedback, start: Value) -> None:
        k, self._format, self._feedback, self._start = values.k, format, feedback, start
        self._importance = k.scratch(values.element, format.block)
        with k.loop(format.block) as column:
            self._importance[column] = pivots[column].splat(k.isa.lanes)
        self._d, self._steps = fit_steps(format, values, self._importance)

    def choose(self, first: Value, values: Pointer, phase: Value, notes: Pointer) -> Callable[[Value, Value], Value]:
        """Note a sub-block's choices. The result gives the value of a column, from its place there."""
        k, format, runs = values.k, self._format, (notes + RUNS).cast(u32[phase.lanes])
        d = from_half(to_half(from_half(self._d) * fma(phase, 0.12, 1.0)))
        rounded, importance = k.scratch(f32[phase.lanes], format.sub_block), self._importance + first

        def decode(at: Value, run: Value, step: Value) -> None:
            for i, level in enumerate(run_levels(format, run)):
                rounded[at + i] = level * step

        def attempt(step: Value, tried: Pointer) -> Sequence[Value]:
            """Each run is chosen after the feedback from those before it. A tile of the feedback is one run."""
            loss = k.variable(step.type)

            def round_run(at: Value, best: list[Value]) -> None:
                tried[at // RUN] = run = nearest_run(format, best, [importance[at + i] for i in range(RUN)], step)
                decode(at, run, step)

            def miss(column: Value, x: Value) -> Value:
                missed = x - rounded[column]
                loss.value = fma(missed * importance[column], missed, loss.value)
                return missed

            self._feedback.round(values, self._start + first, format.sub_block, miss, round_run)
            return [loss.value]

        (scale,) = choose_scale(format, d, self._steps[first // format.sub_block], runs, attempt)
        notes[SCALE], notes[D] = scale, d
        with k.loop(0, format.sub_block, RUN) as at:
            decode(at, runs[at // RUN], run_step(format, d, scale))
        return lambda column, _: rounded[column]
