"""Rounding some rows of a matrix. They are held as [columns, rows], so that each lane of a kernel has a row."""

from collections.abc import Callable

import numpy as np

from skerry.backends.cpu.vector import InstructionSet
from skerry.formats import BlockFormat, GridFormat, GroupedFormat, row_bytes
from skerry.quantization.encoder.kernel import NEGLIGIBLE
from skerry.quantization.rounding.blocks import NOTES, BlocksCall, round_blocks
from skerry.quantization.rounding.compiling import kernel
from skerry.quantization.rounding.factor import PANEL, TILE, Factor, Nesting, Panel, panel_slices
from skerry.quantization.rounding.ladder import Ladder
from skerry.quantization.rounding.metric import Metric
from skerry.quantization.rounding.scales import narrowest
from skerry.quantization.rounding.slab_rows import store, store_groups
from skerry.quantization.rounding.sweeps import GroupsCall, SweepCall, choose_grids, sweep

Searched = BlockFormat | GridFormat | GroupedFormat

_TRIALS = 4
_GRID_TRIALS = 3


def nesting_of(format: Searched) -> Nesting:
    """Groups that are long or uneven get their grids first, and then their columns may go in any order."""
    if isinstance(format, GroupedFormat):
        in_turn = format.group <= PANEL // 2 and format.group % TILE == 0 and format.columns % format.group == 0
        return Nesting(format.group, format.group) if in_turn else Nesting(1, 1)
    return Nesting(format.block, format.sub_block, format.sub_block if isinstance(format, GridFormat) else 1)


class Slab:
    def __init__(self, values: np.ndarray, format: Searched, isa: InstructionSet) -> None:
        self._format, self._isa = format, isa
        self._count, columns = values.shape
        self._rows = self._count + -self._count % self._isa.lanes
        self._weights = np.zeros((columns, self._rows), np.float32)
        self._weights[:, : self._count] = values.T
        self._weights *= abs(self._weights) > NEGLIGIBLE
        self._size = min(format.group, columns) if isinstance(format, GroupedFormat) else format.sub_block
        self._groups = np.arange(columns) // self._size
        self._notes = np.zeros((self._groups[-1] + 1, NOTES, self._rows), np.float32)
        self._codes = np.empty(self._weights.shape, np.uint8)
        self._errors = np.empty_like(self._weights)

    @property
    def errors(self) -> np.ndarray:
        """The weights less their rounded values, as [columns, rows]."""
        return self._errors[:, : self._count]

    def round(self, factor: Factor, calibrated: bool = True) -> None:
        """Choose the grids and round to them. If the factor feeds back, `revise` must follow."""
        format = self._format
        if isinstance(format, GroupedFormat) and (nesting_of(format).block == 1 or not factor.feeds_back):
            self._choose_grids(factor.column_pivots, calibrated)
            self._feed(factor, self._round_to_grids)
        else:
            self._feed(factor, self._round_blocks)

    def revise(self, metric: Metric) -> None:
        """One pass of coordinate descent: each code becomes the best, given all the others as they then are."""
        assert metric.couplings is not None
        for columns, couplings in zip(panel_slices(len(self._weights)), metric.panel_couplings, strict=True):
            values = self._weights[columns] - self._errors[columns]
            targets = metric.couplings[:, columns].T @ self._errors
            targets += values
            self._codes[columns] = self._sweep(targets, values, self._groups[columns], couplings, revises=True)
            np.subtract(self._weights[columns], values, out=self._errors[columns])

    def stored(self) -> np.ndarray:
        format, columns = self._format, len(self._weights)
        if isinstance(format, GroupedFormat):
            return store_groups(format, self._codes, self._notes, self._isa)[: self._count]
        stored = np.empty((self._rows, row_bytes(format, columns)), np.uint8)
        kernel(self._isa, store, format)(self._codes, self._notes, stored, columns // format.block, self._rows)
        return stored[: self._count]

    def _feed(self, factor: Factor, round_panel: Callable[[Factor, Panel, np.ndarray], None]) -> None:
        """Round each panel in turn, once the errors of those before it have moved its values."""
        errors = self._weights[factor.order]
        for panel in factor.panels:
            columns = panel.columns
            if panel.reach is None or not columns.start:
                values = errors[columns].copy()
            else:
                values = panel.reach @ errors[: columns.start]
                values += errors[columns]
            round_panel(factor, panel, values)
            errors[columns] -= values
        self._errors[factor.order] = errors

    def _round_blocks(self, factor: Factor, panel: Panel, values: np.ndarray) -> None:
        format, columns = self._format, factor.order[panel.columns]
        notes = np.empty((len(values) // self._size, NOTES, self._rows), np.float32)
        choices, trials = (format, _GRID_TRIALS) if isinstance(format, GridFormat) else (Ladder.of(format), _TRIALS)
        call = BlocksCall.pack(
            values=values,
            notes=notes,
            pivots=factor.pivots[panel.columns],
            couplings=panel.couplings,
            columns=len(values),
            rows=self._rows,
            trials=trials,
        )
        kernel(self._isa, round_blocks, choices, nesting_of(format).block, self._size)(call)
        self._notes[self._groups[columns[:: self._size]]] = notes
        if not factor.feeds_back and not isinstance(format, GridFormat):  # or else `revise` gives the codes
            self._round_to_grids(factor, panel, values)

    def _round_to_grids(self, factor: Factor, panel: Panel, values: np.ndarray) -> None:
        columns = factor.order[panel.columns]
        self._codes[columns] = self._sweep(values, values, self._groups[columns], panel.couplings, revises=False)

    def _choose_grids(self, importance: np.ndarray, calibrated: bool) -> None:
        assert isinstance(self._format, GroupedFormat)
        ladder, lanes, groups = Ladder.of(self._format), self._isa.lanes, len(self._notes)
        count = self._size + -self._size % TILE  # zeros of no importance fill each group up
        places = self._groups * count + np.arange(len(importance)) % self._size
        values = np.zeros((self._rows // lanes, groups * count, lanes), np.float32)
        values[:, places] = self._weights.reshape(len(places), -1, lanes).transpose(1, 0, 2)
        by_place = np.zeros(groups * count, np.float32)
        by_place[places] = importance
        call = GroupsCall.pack(
            values=values,
            importance=by_place,
            notes=self._notes,
            groups=groups,
            count=count,
            rows=self._rows,
            trials=_TRIALS if calibrated else 1,
            narrowest=narrowest(ladder, self._size),
        )
        favours_outliers = not calibrated and self._format.bits < 8  # finer levels are never tempted to clip them
        kernel(self._isa, choose_grids, ladder, favours_outliers)(call)

    def _sweep(
        self, targets: np.ndarray, values: np.ndarray, groups: np.ndarray, couplings: np.ndarray, revises: bool
    ) -> np.ndarray:
        assert not isinstance(self._format, GridFormat)
        codes = np.empty(values.shape, np.uint8)
        call = SweepCall.pack(
            targets=targets,
            values=values,
            codes=codes,
            notes=self._notes,
            groups=groups,
            couplings=couplings,
            columns=len(values),
            rows=self._rows,
        )
        kernel(self._isa, sweep, Ladder.of(self._format), revises)(call)
        return codes
