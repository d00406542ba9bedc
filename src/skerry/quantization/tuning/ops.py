"""The torch backend's operations over placed matrices, with each device's experts in one grouped product."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, pad

from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.ops.products import activated, rounded_input
from skerry.executor import Chunk
from skerry.formats import GroupedFormat
from skerry.ops import Feedforward, Linear, Routes
from skerry.quantization.tuning.matrices import Matrices
from skerry.weights import Part

_ROW_MULTIPLE = 32  # of an expert's tokens: the CPU's library compiles a product for each new shape
_ALIGNMENT = 8  # `grouped_mm` takes only rows of whole 16 bytes


class GroupedOps(TorchOps):
    """For whole sequences."""

    def __init__(self, matrices: Matrices, sequences: Sequence[Sequence[int]]) -> None:
        super().__init__(matrices, [Chunk(tokens, 0, (), len(tokens)) for tokens in sequences])
        self._shards = matrices.shards

    def experts(self, x: Tensor, routes: Routes[Tensor], experts: Feedforward) -> Tensor:
        chosen = routes.experts.flatten().long()
        counts = chosen.bincount(minlength=routes.routing.experts)
        sizes = (counts + _ROW_MULTIPLE - 1) // _ROW_MULTIPLE * _ROW_MULTIPLE
        gaps, order = sizes - counts, chosen.argsort(stable=True)
        places = torch.arange(len(order), device=self.device) + (gaps.cumsum(0) - gaps)[chosen[order]]
        # Each row is one token's visit to one expert. Those that fill a gap repeat the first token, with no weight.
        tokens = order.new_zeros(int(sizes.sum())).index_copy(0, places, order // routes.routing.active)
        shares = x.new_zeros(len(tokens)).index_copy(0, places, routes.weights.flatten()[order])

        shards = self._shards[experts.gate.weight]
        runs = sizes.split([len(shard) for shard in shards])
        lengths = [int(run.sum()) for run in runs]
        work = zip(shards, runs, tokens.split(lengths), shares.split(lengths), strict=True)
        sums = [
            self._shard_sum(x.to(shard.device), experts, index, *(item.to(shard.device) for item in rows))
            for index, (shard, *rows) in enumerate(work)
            if lengths[index]
        ]
        first, *others = (total.to(self.device) for total in sums)  # only now, so that the devices work at once
        return sum(others, first)

    def _shard_sum(
        self, x: Tensor, experts: Feedforward, shard: int, sizes: Tensor, tokens: Tensor, shares: Tensor
    ) -> Tensor:
        """For each token, the weighted sum of those of its experts that the shard holds."""
        shards = self._shards[experts.gate.weight]
        first = sum(len(earlier) for earlier in shards[:shard])
        own, ends = slice(first, first + len(sizes)), sizes.cumsum(0).int()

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

        rows = x.to(shards[shard].dtype).index_select(0, tokens)
        inner = activated(product(rows, experts.gate), product(rows, experts.up), experts.activation)
        outputs = product(inner, experts.down)
        return torch.zeros_like(x).index_add_(0, tokens, outputs * shares[:, None])

    def _product(self, x: Tensor, layer: Linear, *expert: int) -> Tensor:
        (matrix,) = self._shards[layer.weight]
        y = linear(_as_input(x, layer.weight.parts[0]).to(matrix.dtype), matrix).float()
        if layer.bias:
            y = y + self.weights.floats(layer.bias)
        return y if layer.scale == 1 else y * layer.scale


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
