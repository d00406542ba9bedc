"""The fake quantization of a matrix, or of many experts' matrices at once, and its descent."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from skerry.quantization.tuning.forms import Form, Tunable, read_form, written_form

SLAB_WEIGHTS = 1 << 26
_CACHED_WEIGHTS = 1 << 18  # for each of a CPU's threads
_NOISE = 2  # standard deviations of a weight's summed gradient that are put down to chance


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

    def descend(self, rate: float, gathers: bool = True) -> None:
        """Move the scales by about `rate` of themselves. The gradient may also be gathered for `round_offsets`."""
        if self._values.grad is not None:  # no token may have reached these experts
            for slab, gradient in zip(self._slabs, self._cut(self._values.grad), strict=True):
                slab.descend(gradient, rate, gathers)
            self._values.grad = None

    def round_offsets(self, compliance: float) -> None:
        """Step each code whose rounding offset passes a half. A later call takes the place of this one.

        An offset is a Newton step, for a curvature of the weight's squared gradients over `compliance`. Signs alone
        would pick the weights whose gradients are steadiest, which are those that a whole code's step harms most.
        """
        for slab in self._slabs:
            slab.round_offsets(compliance)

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
        start = read_form(self._format, self._stored, self._values.device)
        self._start = replace(start, codes=start.codes.bfloat16()) if start.highest_code else start  # exact to 256
        self._codes = self._start.codes
        self._moments = self._codes.new_zeros((2, *self._codes.shape)) if start.highest_code else None
        self._gains, self._min_gains, self._row_gains = _Adam(start.d), _Adam(start.d), _Adam(start.d[:, :1])
        self._show(self._rounded())

    def descend(self, gradient: Tensor, rate: float, gathers: bool) -> None:
        start, levels = self._start, _levels(replace(self._start, codes=self._codes))
        missing = levels[0].numel() - gradient.shape[1]  # the last group of a row may be short
        gradient = (pad(gradient, (0, missing)) if missing else gradient).view(levels.shape)
        if gathers and self._moments is not None:
            self._moments[0].add_(gradient)
            self._moments[1].addcmul_(gradient, gradient)
        gradient = gradient.float()
        totals = gradient.sum(-1, keepdim=True)
        along_levels = (gradient * levels).sum(-1, keepdim=True) - totals * start.zero
        gains = (along_levels * start.scales).sum(2, keepdim=True) * start.d
        if start.dmin is not None and start.mins is not None:
            min_gains = (totals * start.mins).sum(2, keepdim=True) * start.dmin
            self._min_gains.descend(min_gains, rate / 2)
            gains += min_gains
        self._gains.descend(gains, rate)
        self._row_gains.descend(gains.sum(1, keepdim=True), rate / 2)
        self._show(self._rounded(), levels)

    def round_offsets(self, compliance: float) -> None:
        if self._moments is None:
            return
        form, (sums, squares) = self._rounded(), self._moments.float()
        steps = form.d * form.scales * (1 if form.codebook is None else form.codebook.diff().mean())
        beyond_noise = sums.abs() - _NOISE * squares.sqrt()
        passes = compliance * beyond_noise > squares * steps.abs() / 2
        moves = (sums.sign() * steps.sign() * passes).bfloat16()
        self._codes = (self._start.codes - moves).clamp_(0, form.highest_code)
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
            codes=self._codes,
            d=storable(start.d * gains),
            dmin=None if start.dmin is None else storable(start.dmin * (gains + self._min_gains.values)),
        )

    def _show(self, form: Form, levels: Tensor | None = None) -> None:
        steps = form.d * form.scales
        lows = -steps * form.zero
        if form.dmin is not None and form.mins is not None:
            lows = lows + form.dmin * form.mins
        levels = _levels(form) if levels is None else levels
        self._values.copy_((levels * steps).add_(lows).flatten(1)[:, : self._values.shape[1]])


def _levels(form: Form) -> Tensor:
    if form.codebook is None:
        return form.codes.float()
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
