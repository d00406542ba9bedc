"""What a block's error costs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from skerry.layers.decoder import Head
from skerry.quantization.tuning.ops import GroupedOps
from skerry.quantization.tuning.placed import PlacedMatrices
from skerry.quantization.tuning.samples import Sample

_HEAD_TOKENS = 4096
_TOKENS_AT_ONCE = 128  # logits take much memory
_TINY = 1e-20


@dataclass(frozen=True)
class Objective:
    metric: Tensor | None = None  # [width, width]; without one, all directions count alike

    def costs(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The length of each token's error as a share of its state's, which the next norm divides by.

        It is not squared, so that the few tokens that took another expert do not drown the rest.
        """
        errors = outputs - targets
        weighted = errors if self.metric is None else errors @ self.metric.to(errors.device)
        return ((weighted * errors).sum(-1) / (targets.square().sum(-1) + _TINY) + _TINY).sqrt()

    def mean(self, samples: Sequence[Sample]) -> float:
        return float(torch.cat([self.costs(sample.quantized, sample.source) for sample in samples]).mean())


def objective_before(head: Head, samples: Sequence[Sample], seed: int) -> Objective:
    """For the last block: the Fisher information of the predictions, which is the curvature of their KL divergence.

    It is found on the host, as the head is often the embedding table.
    """
    matrices, generator = PlacedMatrices([torch.device("cpu")]), torch.Generator().manual_seed(seed)
    matrices.place_rest(head)
    states = torch.cat([sample.source for sample in samples])
    states = states[torch.randperm(len(states), generator=generator)[:_HEAD_TOKENS]]
    gradients = []
    for x in states.split(_TOKENS_AT_ONCE):
        x = x.clone().requires_grad_()
        logits = head.forward(GroupedOps(matrices, [[0] * len(x)]), x)
        chances = logits.detach().softmax(-1)
        drawn = torch.searchsorted(chances.cumsum(-1), torch.rand(len(x), 1, generator=generator))[:, 0]
        chances[torch.arange(len(x)), drawn.clamp(max=chances.shape[1] - 1)] -= 1
        gradients.append(torch.autograd.grad(logits, x, chances)[0] * x.detach().norm(dim=-1, keepdim=True))
    rows = torch.cat(gradients)
    metric = rows.T @ rows
    isotropy = len(metric) / (len(metric) + len(rows))  # for the directions that so few tokens miss
    metric *= (1 - isotropy) / (metric.diagonal().mean() + _TINY)
    metric.diagonal().add_(isotropy)
    return Objective(metric)
