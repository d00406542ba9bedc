"""Routing, and the experts one after another."""

import torch
from torch import Tensor

from skerry.backends.torch.ops.products import ProductOps
from skerry.ops import Feedforward, Routes, Routing


class ExpertOps(ProductOps):
    def route(self, logits: Tensor, routing: Routing) -> Routes[Tensor]:
        scores = logits.sigmoid() if routing.scores == "sigmoid" else logits.softmax(-1)
        ranks = scores + self.weights.floats(routing.bias) if routing.bias else scores if routing.groups else logits
        if groups := routing.groups:
            members = ranks.unflatten(1, (groups.count, -1))
            dropped = _best_first(members.topk(groups.best).values.sum(-1))[:, groups.kept :, None]
            ranks = members.scatter(1, dropped.expand(-1, -1, members.shape[-1]), -torch.inf).flatten(1)
        experts = _best_first(ranks)[:, : routing.active]
        weights = scores.gather(1, experts)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return Routes(routing, experts.int(), weights * routing.scale)

    def experts(self, x: Tensor, routes: Routes[Tensor], experts: Feedforward) -> Tensor:
        total = torch.zeros_like(x)
        for expert in routes.experts[routes.experts >= 0].unique().tolist():
            tokens, ranks = torch.where(routes.experts == expert)
            total.index_add_(0, tokens, self._gated(x[tokens], experts, expert) * routes.weights[tokens, ranks, None])
        return total


def _best_first(ranks: Tensor) -> Tensor:
    return ranks.argsort(dim=-1, descending=True, stable=True)  # topk breaks ties as it likes
