"""Tokens' visits to one device's experts, laid out for grouped products."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

_ROW_MULTIPLE = 32  # the CPU's library compiles a product for each new number of rows


@dataclass(frozen=True)
class Visits:
    """A row for each visit, sorted by expert. Filler rows round each expert's up, and belong to no token."""

    sizes: Tensor  # rows of each expert
    choices: Tensor  # for each row, its place in the flattened [tokens, active] choices; 0 for a filler
    is_real: Tensor  # for each row
    rows: Tensor  # the real rows, token by token
    starts: Tensor  # where each token's begin in `rows`
    active: int

    @classmethod
    def of(cls, chosen: Tensor, experts: range) -> "Visits":
        """`chosen` is the experts of each token."""
        own = (chosen >= experts.start) & (chosen < experts.stop)
        choices = own.flatten().nonzero()[:, 0]
        ascending, order = (chosen.flatten()[choices].long() - experts.start).sort(stable=True)
        counts = ascending.bincount(minlength=len(experts))
        fillers = -counts % _ROW_MULTIPLE
        rows = order.argsort()
        rows += (fillers.cumsum(0) - fillers)[ascending[rows]]
        nothing = choices.new_zeros(int((counts + fillers).sum()))
        is_real, per_token = nothing.bool().index_fill(0, rows, True), own.sum(1)
        starts = per_token.cumsum(0) - per_token
        return cls(counts + fillers, nothing.index_copy(0, rows, choices), is_real, rows, starts, chosen.shape[1])

    def copies(self, x: Tensor) -> Tensor:
        """Each row's token."""
        rows: Tensor = _Transfer.apply(x, self._copies, self._sums)  # type: ignore[no-untyped-call]
        return rows

    def weighted_sums(self, rows: Tensor, weights: Tensor) -> Tensor:
        """For each token, the sum of its rows. `weights` is [tokens, active]."""
        shares = (weights.to(rows.device).flatten()[self.choices] * self.is_real).to(rows.dtype)
        sums: Tensor = _Transfer.apply(rows * shares[:, None], self._sums, self._copies)  # type: ignore[no-untyped-call]
        return sums

    def _copies(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.choices // self.active)

    def _sums(self, rows: Tensor) -> Tensor:
        return embedding_bag(self.rows, rows.contiguous(), self.starts, mode="sum")


class _Transfer(torch.autograd.Function):
    """A linear map with its transpose. Both gather, where autograd would scatter, which is slow."""

    @staticmethod
    def forward(context: Any, x: Tensor, function: Any, transpose: Any) -> Any:
        context.transpose = transpose
        return function(x.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.transpose(gradient), None, None
