"""A short causal convolution of each channel, with SiLU."""

from skerry.backends.cpu.kernels.loops import copy, fill, vectors
from skerry.backends.cpu.kernels.pointwise import silu
from skerry.backends.cpu.kernels.slots import Recurrent, Run
from skerry.backends.cpu.vector import Kernel, Pointer, Value, address, f32, fma, integer, strided, where

BAND = 512  # channels; their taps and latest inputs stay in the nearest cache


class Convolve(Recurrent):
    x = strided(f32)
    output = strided(f32)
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
        new = stage.x[run.first + token] + first
        return Pointer.at(where(token < 0, (state + (history + token) * channels).address, new.address), f32)

    with k.when(run.position.equals(0)), k.loop(history) as row:
        fill(k, state + row * channels, width, 0)
    with k.loop(run.count) as token:
        rows, following = [inputs(token - history + dilation * tap) for tap in range(taps)], inputs(token + 2)
        output = stage.output[run.first + token] + first
        for offset, lanes in vectors(k, width):
            (following + offset).prefetch()
            total = k.constant(f32[lanes], 0)
            for tap, source in enumerate(rows):
                total = fma((source + offset).load(lanes), (weights + tap * channels + offset).load(lanes), total)
            (output + offset).store(silu(total))
    with k.loop(history) as row:  # oldest first, so a row is read before it is overwritten
        copy(k, inputs(run.firm - history + row), state + row * channels, width)
