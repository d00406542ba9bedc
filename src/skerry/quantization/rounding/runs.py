"""Choices for IQ2 and IQ3, whose columns are rounded eight at a time, and the words that note them."""

from collections.abc import Callable

from skerry.backends.cpu.vector import Pointer, Value, f32, fma, from_half, to_half, u32
from skerry.formats import GridFormat
from skerry.quantization.encoder.run_search import RunSubBlock, fit_steps, run_step
from skerry.quantization.encoder.runs import RUN, run_levels

SCALE, D, RUNS = range(3)  # places among a sub-block's notes


class RunChoices:
    """Chooses for one block, whose columns' best values and pivots it is made from."""

    def __init__(self, format: GridFormat, values: Pointer, pivots: Pointer) -> None:
        k, self._format = values.k, format
        self._importance = k.scratch(values.element, format.block)
        with k.loop(format.block) as column:
            self._importance[column] = pivots[column].splat(k.isa.lanes)
        self._d, self._steps = fit_steps(format, values, self._importance)

    def choose(self, first: Value, values: Pointer, phase: Value, notes: Pointer) -> Callable[[Value, Value], Value]:
        """Note a sub-block's choices. The result gives the value of a column, from its place there."""
        k, format, runs = values.k, self._format, (notes + RUNS).cast(u32[phase.lanes])
        d = from_half(to_half(from_half(self._d) * fma(phase, 0.12, 1.0)))
        sub_block = RunSubBlock(format, values, self._importance + first)
        scale, _ = sub_block.choose_scale(d, self._steps[first // format.sub_block], runs)
        notes[SCALE], notes[D] = scale, d
        rounded = k.scratch(f32[phase.lanes], format.sub_block)
        with k.loop(format.sub_block // RUN) as run:
            for i, level in enumerate(run_levels(format, runs[run])):
                rounded[run * RUN + i] = level * run_step(format, d, scale)
        return lambda column, _: rounded[column]
