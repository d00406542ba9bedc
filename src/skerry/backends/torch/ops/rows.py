"""Operations on each token's own row."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from skerry.backends.torch.ops.step import Step
from skerry.ops import Norm


class RowOps(Step):
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        groups: Tensor = x.unflatten(-1, (-1, norm.group or x.shape[-1]))
        scaled = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + norm.epsilon)
        return (scaled * self.weights.floats(norm.weight).view(-1, groups.shape[-1])).flatten(-2)

    def add(self, x: Tensor, branch: Tensor, scale: float) -> Tensor:
        return x + branch * scale

    def gate(self, x: Tensor, gates: Tensor, function: Literal["sigmoid", "silu"]) -> Tensor:
        factors = gates.sigmoid() if function == "sigmoid" else silu(gates)
        return x * factors.repeat_interleave(x.shape[1] // gates.shape[1], 1)

    def split(self, x: Tensor, *widths: int) -> tuple[Tensor, ...]:
        return tuple(part.flatten(1).contiguous() for part in x.unflatten(1, (-1, sum(widths))).split(list(widths), -1))

    def outputs(self, x: Tensor) -> Tensor:
        pieces = zip(x.split(self.lengths), self.chunks, strict=True)
        return torch.cat([rows[len(rows) - chunk.outputs :] for rows, chunk in pieces])

    def on_host(self, x: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        return torch.tensor(function(x.numpy(force=True).copy()), dtype=x.dtype, device=self.device)
