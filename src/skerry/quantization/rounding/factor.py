"""The order in which columns are rounded, and how each one's error moves those after it: a block LDL factor."""

from typing import NamedTuple

import numpy as np

PANEL = 256  # columns whose feedback stays inside a kernel. Between panels it is a matrix product
TILE = 8  # columns that a kernel holds in registers
_LEAF = 32  # LAPACK, which NumPy calls in float64, factors only matrices this small


class Nesting(NamedTuple):
    """Columns that must stay together in the order, because they share a scale or an entry of a grid."""

    block: int
    sub_block: int
    run: int = 1  # these also keep their own order


class Panel(NamedTuple):
    columns: slice  # of the order
    reach: np.ndarray | None  # [columns, earlier columns]: how far their errors move this panel's best values
    couplings: np.ndarray  # `tiled`: how far a column's miss moves the best value of each later one


class Factor(NamedTuple):
    """If each column misses its best value by m, given the columns before it, tr(E H Eᵀ) is Σ pivot * m²."""

    order: np.ndarray
    pivots: np.ndarray
    panels: list[Panel]

    @property
    def feeds_back(self) -> bool:
        return self.panels[0].reach is not None

    @property
    def column_pivots(self) -> np.ndarray:
        return self.pivots[np.argsort(self.order)]


def panel_slices(columns: int, block: int = 1) -> list[slice]:
    width = PANEL - PANEL % block
    return [slice(first, min(first + width, columns)) for first in range(0, columns, width)]


def tiled(couplings: np.ndarray) -> np.ndarray:
    """[from, to] as [to // TILE, from, to % TILE], filled up to a whole panel."""
    whole = np.zeros((PANEL, PANEL), np.float32)
    whole[: len(couplings), : len(couplings)] = couplings
    return np.ascontiguousarray(whole.reshape(PANEL, -1, TILE).transpose(1, 0, 2))


def independent(importance: np.ndarray, block: int = 1) -> Factor:
    """For columns whose errors do not interact."""
    nothing = np.zeros(PANEL * PANEL, np.float32)
    panels = [Panel(columns, None, nothing) for columns in panel_slices(len(importance), block)]
    return Factor(np.arange(len(importance)), importance, panels)


def factorize(importance: np.ndarray, couplings: np.ndarray | None, nesting: Nesting) -> Factor:
    """Of the moment `couplings * importance`. If that is not positive definite, only its diagonal is believed."""
    if couplings is None:
        return independent(importance, nesting.block)
    order = _order(importance, nesting)
    pivots, panels = np.empty_like(importance), []
    root = np.empty_like(couplings)  # lower triangular, and the moment is root.T @ root
    for columns in reversed(panel_slices(len(order), nesting.block)):
        first, stop = columns.start, columns.stop
        strip = couplings[order[columns]].take(order[:stop], 1)
        strip *= importance[order[:stop]]
        if stop < len(order):  # leave out what later columns can make up for
            strip -= root[stop:, columns].T @ root[stop:, :stop]
        try:
            inverse = _inverse_root(strip[:, columns])
        except np.linalg.LinAlgError:
            return independent(importance, nesting.block)
        root[columns, :first] = inverse.T @ strip[:, :first]
        pivots[columns] = inverse.diagonal() ** -2
        panels.append(Panel(columns, inverse @ root[columns, :first], tiled((inverse / -inverse.diagonal()).T)))
    return Factor(order, pivots, panels[::-1])


def _order(importance: np.ndarray, nesting: Nesting) -> np.ndarray:
    """The most important first, at each level, since those leave the most columns to make up for their error."""
    keys = []
    for size in reversed(nesting):
        keys += [np.arange(len(importance)) // size, -importance.reshape(-1, size).sum(1).repeat(size)]
    order: np.ndarray = np.lexsort(keys)
    return order


def _inverse_root(moment: np.ndarray) -> np.ndarray:
    """The inverse of the lower triangular G for which Gᵀ G is the moment."""
    if len(moment) <= _LEAF:
        return np.tril(np.linalg.inv(np.linalg.cholesky(moment[::-1, ::-1])[::-1, ::-1].T))
    half, inverse = len(moment) // 2, np.zeros_like(moment)
    inverse[half:, half:] = later = _inverse_root(moment[half:, half:])
    corner = later.T @ moment[half:, :half]
    inverse[:half, :half] = earlier = _inverse_root(moment[:half, :half] - corner.T @ corner)
    inverse[half:, :half] = -later @ corner @ earlier
    return inverse
