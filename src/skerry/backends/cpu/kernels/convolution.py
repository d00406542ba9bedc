"""A short causal convolution of each channel, with SiLU."""

from skerry.backends.cpu.kernels.pointwise import silu
from skerry.backends.cpu.kernels.rows import vectors
from skerry.backends.cpu.kernels.slots import Recurrent, Run
from skerry.backends.cpu.vector import Kernel, Pointer, Value, address, f32, fma, integer, where

BAND = 512  # channels; their taps and latest inputs stay in the nearest cache


class Convolve(Recurrent):
    x = address()
    x_stride = integer()
    output = address()
    output_stride = integer()
    weights = address(f32)  # [taps, channels]
    dilation = integer()


def convolve(k: Kernel, channels: int, taps: int) -> None:
    """One item is one band of channels for one run."""
    stage = Convolve(k.pointer())
    band, run = stage.part_and_run(k.integer())
    whole, rest = divmod(channels, BAND)
    for width, chosen in ((whole and BAND, band < whole), (rest, band >= whole)):
        if width:
            with k.when(chosen):
                _band(k, stage, run, band * BAND, width, channels, taps)


def _band(k: Kernel, stage: Convolve, run: Run, first: Value, width: int, channels: int, taps: int) -> None:
    dilation, state, weights = stage.dilation, stage.state(run) + first, stage.weights + first
    history = dilation * (taps - 1)

    def inputs(token: Value) -> Pointer:
        """Tokens before the run have negative numbers."""
        new = (stage.x + (run.first + token) * stage.x_stride).cast(f32) + first
        return Pointer.at(where(token < 0, (state + (history + token) * channels).address, new.address), f32)

    with k.when(run.position.equals(0)), k.loop(history) as row:
        for offset, lanes in vectors(k, width):
            (state + row * channels + offset).store(k.constant(f32[lanes], 0))
    with k.loop(run.count) as token:
        rows, following = [inputs(token - history + dilation * tap) for tap in range(taps)], inputs(token + 2)
        output = (stage.output + (run.first + token) * stage.output_stride).cast(f32) + first
        for offset, lanes in vectors(k, width):
            (following + offset).prefetch()
            total = k.constant(f32[lanes], 0)
            for tap, source in enumerate(rows):
                total = fma((source + offset).load(lanes), (weights + tap * channels + offset).load(lanes), total)
            (output + offset).store(silu(total))
    with k.loop(history) as row:  # oldest first, so a row is read before it is overwritten
        source = inputs(run.firm - history + row)
        for offset, lanes in vectors(k, width):
            (state + row * channels + offset).store((source + offset).load(lanes))
