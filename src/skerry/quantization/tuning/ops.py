"""The torch backend's operations over placed matrices, with each device's experts in one grouped product."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, pad

from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.ops.products import activated, rounded_input
from skerry.executor import Chunk
from skerry.formats import GroupedFormat
from skerry.ops import Feedforward, Linear, Routes
from skerry.quantization.tuning.delta import recall_in_runs
from skerry.quantization.tuning.placed import PlacedMatrices
from skerry.quantization.tuning.visits import Visits
from skerry.weights import Part

_ALIGNMENT = 8  # `grouped_mm` takes only rows of whole 16 bytes


class GroupedOps(TorchOps):
    """For whole sequences."""

    def __init__(self, matrices: PlacedMatrices, sequences: Sequence[Sequence[int]]) -> None:
        super().__init__(matrices, [Chunk(tokens, 0, (), len(tokens)) for tokens in sequences])
        self._shards = matrices.shards

    def experts(self, x: Tensor, routes: Routes[Tensor], experts: Feedforward) -> Tensor:
        shards = self._shards[experts.gate.weight]
        runs = [range(*pair) for pair in pairwise(accumulate(map(len, shards), initial=0))]
        # Laying out the visits waits for each device, so it comes first. Then they all compute at once.
        visits = [Visits.of(routes.experts.to(shard.device), run) for shard, run in zip(shards, runs, strict=True)]
        sums = [
            own.weighted_sums(self._outputs(own.copies(x.to(shard)), own.sizes, experts, index, run), routes.weights)
            for index, (shard, run, own) in enumerate(zip(shards, runs, visits, strict=True))
            if len(own.rows)
        ]
        first, *others = (total.to(x) for total in sums)
        return sum(others, first)

    def _outputs(self, rows: Tensor, sizes: Tensor, experts: Feedforward, shard: int, run: range) -> Tensor:
        """What a shard's experts make of their rows, of which each has its size."""
        own, ends = slice(run.start, run.stop), sizes.cumsum(0).int()

        def product(rows: Tensor, layer: Linear) -> Tensor:
            parts = layer.weight.parts
            if len(parts) == 1:
                rows = _as_input(rows, parts[0])
            elif any(isinstance(part.format, GroupedFormat) and part.format.input_rounding for part in parts):
                rows = torch.cat(list(map(_as_input, rows.split(sizes.tolist()), parts[own])))
            y = _grouped_product(rows, self._shards[layer.weight][shard], ends)
            if layer.bias:
                y = y + self.weights.floats(layer.bias, (own,)).to(y).repeat_interleave(sizes, 0, output_size=len(y))
            return y if layer.scale == 1 else y * layer.scale

        gate, up = product(rows, experts.gate), product(rows, experts.up)
        return product(activated(gate, up, experts.activation), experts.down)

    def _product(self, x: Tensor, layer: Linear, *expert: int) -> Tensor:
        (matrix,) = self._shards[layer.weight]
        y = linear(_as_input(x, layer.weight.parts[0]).to(matrix.dtype), matrix).float()
        if layer.bias:
            y = y + self.weights.floats(layer.bias)
        return y if layer.scale == 1 else y * layer.scale

    def _recall(self, state: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor]:
        return recall_in_runs(state, *terms)


def _as_input(x: Tensor, part: Part) -> Tensor:
    """Rounded as the part's format asks. The gradient passes straight through."""
    if not (isinstance(part.format, GroupedFormat) and part.format.input_rounding):
        return x
    return x + (rounded_input(x.detach().float(), part.format.input_rounding) - x.detach()).to(x.dtype)


def _grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    outputs, columns = matrices.shape[1:]
    if outputs % _ALIGNMENT or columns % _ALIGNMENT:
        rows = pad(rows, (0, -columns % _ALIGNMENT))
        matrices = pad(matrices, (0, -columns % _ALIGNMENT, 0, -outputs % _ALIGNMENT))
        return _grouped_product(rows, matrices, ends)[:, :outputs]
    return grouped_mm(rows, matrices.mT, offs=ends)
