"""The fake quantization of a matrix, or of many experts' matrices at once, and its descent."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from skerry.quantization.tuning.forms import Form, Tunable, read_form, written_form

SLAB_WEIGHTS = 1 << 26
_CACHED_WEIGHTS = 1 << 18  # for each of a CPU's threads


@dataclass(frozen=True)
class Rates:
    """How far one step moves each kind of parameter."""

    offsets: float  # in codes
    gains: float  # as a share of a block's scale
    row_gains: float


class FakeQuantizer:
    """Keeps `values` equal to what its rows would be stored as, while it follows their gradient.

    The backward pass through the rounding is written out, for a slab of rows at a time. That needs no graph and no
    copy of the weights, and on a CPU a slab stays in the cache for all of its passes.
    """

    def __init__(self, format: Tunable, stored: np.ndarray, values: Tensor, slab_weights: int = SLAB_WEIGHTS) -> None:
        """`stored` is uint8 [rows, row bytes]. `values`, which holds as many rows, is filled in."""
        if values.is_cpu:
            slab_weights = min(slab_weights, _CACHED_WEIGHTS * torch.get_num_threads())
        self._values, self._slab_rows = values, max(1, slab_weights // values.shape[-1])
        pieces = np.split(stored, range(self._slab_rows, len(stored), self._slab_rows))
        self._slabs = [_Slab(format, *pair) for pair in zip(pieces, self._cut(values), strict=True)]

    def descend(self, rates: Rates) -> None:
        if self._values.grad is not None:  # no token may have reached these experts
            for slab, gradient in zip(self._slabs, self._cut(self._values.grad), strict=True):
                slab.descend(gradient, rates)
            self._values.grad = None

    def reset(self) -> None:
        """Go back to the rows as they were given."""
        for slab in self._slabs:
            slab.reset()

    def stored(self) -> np.ndarray:
        return np.concatenate([slab.stored() for slab in self._slabs])

    def _cut(self, matrices: Tensor) -> tuple[Tensor, ...]:
        return tuple(matrices.detach().flatten(0, -2).split(self._slab_rows))


class _Slab:
    def __init__(self, format: Tunable, stored: np.ndarray, values: Tensor) -> None:
        self._format, self._stored, self._values = format, stored, values
        self.reset()

    def reset(self) -> None:
        self._start = start = read_form(self._format, self._stored, self._values.device)  # its codes gather offsets
        self._gains, self._row_gains = _Adam(start.d), _Adam(start.d[:, :1])
        self._min_gains = _Adam(start.d)
        self._show(self._rounded())

    def descend(self, gradient: Tensor, rates: Rates) -> None:
        form, start = self._rounded(), self._start
        missing = form.codes[0].numel() - gradient.shape[1]  # the last group of a row may be short
        gradient = (pad(gradient, (0, missing)) if missing else gradient).float().view(form.codes.shape)
        totals = gradient.sum(-1, keepdim=True)
        along_levels = (gradient * _levels(form)).sum(-1, keepdim=True) - totals * form.zero
        gains = (along_levels * form.scales).sum(2, keepdim=True) * start.d
        if start.dmin is not None and start.mins is not None:
            min_gains = (totals * start.mins).sum(2, keepdim=True) * start.dmin
            self._min_gains.descend(min_gains, rates.gains / 2)
            gains += min_gains
        self._gains.descend(gains, rates.gains)
        self._row_gains.descend(gains.sum(1, keepdim=True), rates.row_gains)
        if start.highest_code and rates.offsets:
            start.codes.addcmul_(gradient.sign(), (form.d * form.scales).sign(), value=-rates.offsets)
            start.codes.clamp_(0, start.highest_code)
        self._show(self._rounded())

    def stored(self) -> np.ndarray:
        return written_form(self._format, self._stored, self._rounded())

    def _rounded(self) -> Form:
        start = self._start

        def storable(values: Tensor) -> Tensor:
            largest = start.precision.largest
            return values.clamp(-largest, largest).to(getattr(torch, start.precision.dtype)).float()

        # A gain scales the minima too, and so the whole block about zero. Moving `d` alone would shift its mean.
        gains = 1 + self._gains.values + self._row_gains.values
        return replace(
            start,
            codes=start.codes.round() if start.highest_code else start.codes,
            d=storable(start.d * gains),
            dmin=None if start.dmin is None else storable(start.dmin * (gains + self._min_gains.values)),
        )

    def _show(self, form: Form) -> None:
        steps = form.d * form.scales
        lows = -steps * form.zero
        if form.dmin is not None and form.mins is not None:
            lows = lows + form.dmin * form.mins
        self._values.copy_(torch.addcmul(lows, _levels(form), steps).flatten(1)[:, : self._values.shape[1]])


def _levels(form: Form) -> Tensor:
    if form.codebook is None:
        return form.codes
    return form.codebook.index_select(0, form.codes.int().flatten()).view_as(form.codes)


class _Adam:
    _MEAN_DECAY, _SQUARE_DECAY = 0.8, 0.98

    def __init__(self, like: Tensor) -> None:
        self.values, self._mean, self._square = like.new_zeros((3, *like.shape))
        self._steps = 0

    def descend(self, gradient: Tensor, rate: float) -> None:
        self._steps += 1
        self._mean.lerp_(gradient, 1 - self._MEAN_DECAY)
        self._square.lerp_(gradient.square(), 1 - self._SQUARE_DECAY)
        unbiasing = math.sqrt(1 - self._SQUARE_DECAY**self._steps) / (1 - self._MEAN_DECAY**self._steps)
        self.values.addcdiv_(self._mean, self._square.sqrt().add_(1e-30), value=-rate * unbiasing)
