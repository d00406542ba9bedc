"""GGUF's IQ1 to IQ3 formats, in which a run of weights is an entry of a grid."""

import functools
from collections.abc import Callable

import numpy as np

from skerry.formats.description import Field, GridFormat, Plane


def _plane(width: int, count: int, position: Callable[[int], int]) -> Plane:
    return Plane(width, tuple(map(position, range(count))))


def _run(width: int, count: int, byte: int) -> Plane:
    """One element after another, from the low bits of `byte` on."""
    return _plane(width, count, lambda i: 8 * byte + width * i)


def _triples(count: int, byte: int) -> list[Plane]:
    """Elements of three bits, four in every two bytes. Some straddle a byte, so each bit is a plane."""
    return [Plane(1, tuple(8 * byte + 16 * (i // 4) + 3 * (i % 4) + bit for i in range(count))) for bit in range(3)]


def _field(*planes: Plane) -> Field:
    return Field(planes)


def _mirrored(*magnitudes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return magnitudes, tuple(-magnitude for magnitude in magnitudes)


_LEADING_D = _field(_run(8, 1, 0), _run(8, 1, 1))
_NUDGED = ((-7, 1, 9), (-9, -1, 7))  # -1, 0 and 1 in eighths, with an eighth added or taken away
_TWO_BIT = _mirrored(8, 25, 43)

IQ1_S = GridFormat(
    "IQ1_S",
    50,
    _NUDGED,
    unit=1 / 8,
    d=_LEADING_D,
    scales=_field(_plane(3, 8, lambda i: 8 * 34 + 16 * i + 12)),
    indices=_field(_run(8, 32, 2), *_triples(32, 34)),
    signs=_field(_plane(1, 8, lambda i: 8 * 34 + 16 * i + 15)),
)
IQ1_M = GridFormat(
    "IQ1_M",
    56,
    _NUDGED,
    unit=1 / 8,
    d=_field(*(Plane(4, (8 * byte + 4,)) for byte in (49, 51, 53, 55))),
    scales=_field(*_triples(16, 48)),
    indices=_field(_run(8, 32, 0), _plane(3, 32, lambda i: 8 * 32 + 4 * i)),
    signs=_field(_plane(1, 32, lambda i: 8 * 32 + 4 * i + 3)),
)
IQ2_XXS = GridFormat(
    "IQ2_XXS",
    66,
    _TWO_BIT,
    unit=1 / 8,
    d=_LEADING_D,
    scales=_field(_plane(4, 8, lambda i: 8 * 6 + 64 * i + 28)),
    indices=_field(_plane(8, 32, lambda i: 8 * 2 + 64 * (i // 4) + 8 * (i % 4))),
    signs=_field(_plane(1, 224, lambda i: 8 * 6 + 64 * (i // 28) + i % 28)),
)
IQ2_XS = GridFormat(
    "IQ2_XS",
    74,
    _TWO_BIT,
    unit=1 / 8,
    d=_LEADING_D,
    scales=_field(_run(4, 16, 66)),
    indices=_field(_plane(8, 32, lambda i: 8 * 2 + 16 * i), _plane(1, 32, lambda i: 8 * 3 + 16 * i)),
    signs=_field(_plane(1, 224, lambda i: 8 * 3 + 16 * (i // 7) + 1 + i % 7)),
)
IQ2_S = GridFormat(
    "IQ2_S",
    82,
    _TWO_BIT,
    unit=1 / 8,
    d=_LEADING_D,
    scales=_field(_run(4, 16, 74)),
    indices=_field(_run(8, 32, 2), _run(2, 32, 66)),
    signs=_field(_run(1, 256, 34)),
)
IQ3_XXS = GridFormat(
    "IQ3_XXS",
    98,
    _mirrored(4, 12, 20, 28, 36, 44, 52, 62),
    unit=1 / 4,
    d=_LEADING_D,
    scales=_field(_plane(4, 8, lambda i: 8 * 66 + 32 * i + 28)),
    indices=_field(_run(8, 64, 2)),
    signs=_field(_plane(1, 224, lambda i: 8 * 66 + 32 * (i // 28) + i % 28)),
)
IQ3_S = GridFormat(
    "IQ3_S",
    110,
    _mirrored(1, 3, 5, 7, 9, 11, 13, 15),
    unit=1,
    d=_LEADING_D,
    scales=_field(_run(4, 8, 106)),
    indices=_field(_run(8, 64, 2), _run(1, 64, 66)),
    signs=_field(_run(1, 256, 74)),
)


@functools.cache
def grid_codes(name: str) -> np.ndarray:
    """A format's grid as [entries, columns of an entry]. Each code is a place in the format's levels."""
    from gguf import quants  # slow to import

    source = getattr(quants, name)
    source.init_grid()
    codes: np.ndarray = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape))
    return codes
