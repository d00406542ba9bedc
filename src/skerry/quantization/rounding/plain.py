"""Weights that are rounded as they are read, with no calibration. This is all of the `fast` effort."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from skerry.errors import SkerryError
from skerry.formats import F16, F32, FloatFormat, Format, GroupedFormat, GroupedScheme, InputRounding, dequantize
from skerry.quantization.encoder import Encoder, UnstorableError
from skerry.quantization.rounding.guessing import Guesses, gains_by_guessing
from skerry.quantization.rounding.matrix import round_matrix
from skerry.weights import Part, Weight
from skerry.weights.parts import Derived


def grouped_format(scheme: GroupedScheme, columns: int, input_scale: float | None = None) -> GroupedFormat:
    """For a matrix of this width. Static activations need `input_scale`: the input that one step of int8 stands for."""
    rounding = InputRounding() if scheme.activations else None
    if scheme.activations == "static":
        if input_scale is None:
            raise SkerryError("Static W8A8 scales come from calibration. Quantize with --effort calibrated.")
        step = scheme.scale or F32
        stored = float(dequantize(step, Encoder(F32, step)(np.array([[input_scale]], "f4").view(np.uint8)))[0, 0])
        rounding = InputRounding(static=lambda: (stored or 2.0**-24, 0))  # an input of zeros takes any scale
    scale = scheme.scale or (F32 if scheme.element == "e4m3" else F16)
    group = min(scheme.group or columns, columns)
    return GroupedFormat(scheme.element, columns, group, scale, scheme.zero_points, input_rounding=rounding)


def is_stored_as(weight: Weight, planned: Format | GroupedScheme) -> bool:
    """It is then copied. Static input scales are calibration's, so they are never those that are stored."""
    if isinstance(planned, GroupedScheme):
        return planned.activations != "static" and is_stored_as(weight, grouped_format(planned, weight.shape[-1]))
    return all(part.format == planned for part in weight.parts)


def loses(weight: Weight, planned: Format | GroupedScheme) -> bool:
    """Floats are as near as they can be, and a weight that is stored as planned is copied."""
    return not isinstance(planned, FloatFormat) and not is_stored_as(weight, planned)


@contextmanager
def naming(part: Part) -> Iterator[None]:
    try:
        yield
    except UnstorableError as error:
        raise SkerryError(f"The tensor {part.name} in {part.path} {error}") from None


class _Encoded(Derived):
    """Its rows are checked already."""


def _converter(source: Format, target: Format) -> Callable[[np.ndarray, np.ndarray | None], np.ndarray]:
    """Takes stored rows, and a guess at each column's importance."""
    if not isinstance(target, GroupedFormat):
        return Encoder(source, target)
    if source == target:
        return lambda rows, _: rows
    floats = Encoder(source, F32)  # which refuses NaN
    return lambda rows, guess: round_matrix(floats(rows).view(np.float32), target, None, guess)


def encoded_part(part: Part, format: Format, guesses: Guesses | None = None) -> Part:
    if isinstance(part, _Encoded) and part.format == format:
        return part
    convert = _converter(part.format, format)

    def read(first: int, stop: int) -> np.ndarray:
        with naming(part):
            if not guesses or part.format == format:
                return convert(part.rows(first, stop), None)
            return np.concatenate([convert(rows, guess) for rows, guess in guesses.for_rows(first, stop)])

    return _Encoded(part.name, part.path, format, part.shape, read)


def encoded(weight: Weight, format: Format | GroupedScheme) -> Weight:
    """The weight in another format. Its rows are checked, and rounded with no calibration, whenever they are read."""
    target = grouped_format(format, weight.shape[-1]) if isinstance(format, GroupedScheme) else format
    guessing = gains_by_guessing(weight, target)
    parts = (encoded_part(p, target, Guesses(p, weight.shape[-2]) if guessing else None) for p in weight.parts)
    return replace(weight, parts=tuple(parts))
