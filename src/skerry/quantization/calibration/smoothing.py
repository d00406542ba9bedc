"""SmoothQuant: a few large channels would set a token's int8 step, so part of their size moves into the weights.

A channel of a norm is divided by a factor, and that column of everything that reads the norm is multiplied by it.
The same is done from an MLP's up projection to its down projection. The model computes what it did before.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from skerry.formats import F32, FloatFormat, dequantize
from skerry.layers.decoder import find
from skerry.models import Model
from skerry.ops import Feedforward
from skerry.quantization.calibration.norm_readers import norm_readers
from skerry.quantization.rounding.pieces import cut
from skerry.quantization.rounding.plain import encoded_part
from skerry.weights import Part, Weight
from skerry.weights.parts import Derived

_STRENGTH = 0.5  # the share of the difficulty that moves, as in the paper
_STATIC_STRENGTH = 0.75  # one scale for all tokens leaves the inputs far coarser than the weights
_LARGEST_FACTOR = 64.0
_NORM_TOLERANCE = 2.0**-8  # bfloat16's own


@dataclass(frozen=True)
class Smoothing:
    weights: Mapping[Weight, Weight]  # every one that changed, as F32 that is computed as it is read
    factors: Mapping[Weight, np.ndarray]  # by which a matrix's columns were multiplied, and its inputs divided


def smoothed(model: Model, peaks: Mapping[Weight, np.ndarray], static: Collection[Weight] = ()) -> Smoothing:
    """`peaks` has the matrices that will take int8 inputs, with the largest magnitude of each input channel.

    Those in `static` will have one input scale for all tokens.
    """
    weights: dict[Weight, Weight] = {}
    factors: dict[Weight, np.ndarray] = {}
    for norm, readers in norm_readers(model.decoder).items():
        served = [weight for weight in readers if weight in peaks]
        width = min(weight.shape[-1] for weight in readers)
        fits = all(weight.shape[-1] in (width, norm.size) for weight in readers) and norm.size % width == 0
        if served and fits and model.decoder.embed.table not in readers:
            weights[norm], channels = _divided_norm(model, norm, _balance(served, peaks, static, width))
            factors |= {weight: np.tile(channels, weight.shape[-1] // width) for weight in readers}
    row_factors: dict[Weight, np.ndarray] = {}
    for mlp in find(model.decoder, Feedforward):
        down, is_linear_in_up = mlp.down.weight, mlp.activation.limit is None and not mlp.activation.up_offset
        if down in peaks and len(down.shape) == 2 and is_linear_in_up:  # routed experts' channels are unrelated
            factors[down] = _balance([down], peaks, static, down.shape[-1])
            row_factors[mlp.up.weight] = 1 / factors[down]
            if mlp.up.bias:
                weights[mlp.up.bias] = _scaled(mlp.up.bias, 1 / factors[down], None)
    weights |= {
        weight: _scaled(weight, factors.get(weight), row_factors.get(weight)) for weight in factors | row_factors
    }
    return Smoothing(weights, factors)


def _balance(
    readers: Sequence[Weight], peaks: Mapping[Weight, np.ndarray], static: Collection[Weight], width: int
) -> np.ndarray:
    """float32 factors around 1. A constant would change no rounding, and would only take norms from their range."""
    inputs = np.max([peaks[weight].reshape(-1, width).max(0) for weight in readers], 0)
    columns = np.zeros(width, np.float32)
    for piece in (piece for weight in readers for piece in cut(weight, F32, 1)):
        columns = np.maximum(columns, abs(piece.encode().view(np.float32)).reshape(-1, width).max(0))
    logs, live = np.zeros(width), (inputs > 0) & np.isfinite(inputs) & (columns > 0)
    if live.any():
        strength = _STATIC_STRENGTH if any(weight in static for weight in readers) else _STRENGTH
        logs[live] = strength * np.log(inputs[live]) - (1 - strength) * np.log(columns[live])
        logs[live] -= np.median(logs[live])
    factors: np.ndarray = np.exp(logs).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR).astype(np.float32)
    return factors


def _divided_norm(model: Model, norm: Weight, wanted: np.ndarray) -> tuple[Weight, np.ndarray]:
    """With the factors that it was divided by, which are moved so that the checkpoint's type holds the result exactly.

    That matters most for a norm that is stored as 1 + w. With several streams only the first can be exact, so a
    factor shrinks until the others are close.
    """
    stored = model.stored_tensors[model.origin(norm).tensors[0]].format
    kind, offset = stored if isinstance(stored, FloatFormat) else F32, np.float32(model.is_stored_less_one(norm))
    old = dequantize(F32, encoded_part(norm.parts[0], F32).rows(0, 1)).reshape(-1, len(wanted))

    def held(values: np.ndarray) -> np.ndarray:
        part = _constant(norm.parts[0], (values - offset).clip(-kind.largest, kind.largest).ravel())
        rounded: np.ndarray = dequantize(kind, encoded_part(part, kind).rows(0, 1)) + offset
        return rounded.reshape(values.shape)

    new, factors, settled = old.copy(), np.ones_like(wanted), np.zeros(len(wanted), bool)
    for share in (1, 0.75, 0.5, 0.25):
        first = held(old[0] / wanted**share)
        tried = np.divide(old[0], first, out=np.ones_like(first), where=old[0] * first > 0)
        values = held(old / tried)
        good = ~settled & (abs(values * tried - old) <= _NORM_TOLERANCE * abs(old)).all(0)
        new[:, good], factors[good] = values[:, good], tried[good]
        settled |= good
    return replace(norm, parts=(_constant(norm.parts[0], new.ravel()),)), factors


def _constant(like: Part, values: np.ndarray) -> Part:
    return Derived(like.name, like.path, F32, values.shape, lambda first, stop: values[None])


def _scaled(weight: Weight, columns: np.ndarray | None, rows: np.ndarray | None) -> Weight:
    def scaled(part: Part) -> Part:
        def read(first: int, stop: int) -> np.ndarray:
            values = dequantize(part.format, part.rows(first, stop))
            if columns is not None:
                values *= columns
            if rows is not None:
                values *= rows[first:stop, None]
            return values

        return Derived(part.name, part.path, F32, part.shape, read)

    return replace(weight, parts=tuple(map(scaled, weight.parts)))
