"""Operations on residual streams, and the n-gram rows that are added to them."""

import torch
from torch import Tensor

from skerry.backends.torch.ops.step import Step
from skerry.ops import NgramTable
from skerry.ops.streams import LEAST_AGREEMENT


class StreamOps(Step):
    def spread(
        self, x: Tensor, streams: int, gates: Tensor | None = None, scale: float = 1.0, onto: Tensor | None = None
    ) -> Tensor:
        factors = x.new_ones(len(x), streams) if gates is None else gates.sigmoid()
        copies = (x[:, None] * (factors * scale)[..., None]).flatten(1)
        return copies if onto is None else onto + copies

    def merge(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        gated: Tensor = (x * gates.sigmoid()).unflatten(1, (streams, -1))
        return gated.mean(1)

    def agreement(self, x: Tensor, other: Tensor, streams: int) -> Tensor:
        terms: Tensor = (x * other).unflatten(1, (streams, -1))
        products: Tensor = terms.sum(2) * terms.shape[2] ** -0.5
        return products.sign() * products.abs().clamp_min(LEAST_AGREEMENT).sqrt()

    def embed_ngrams(self, table: NgramTable) -> Tensor:
        return torch.from_numpy(self.states.lookup(table).rows(self.chunks)).to(self.device)
