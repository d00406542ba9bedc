"""Multi-head latent attention, which caches one compressed vector for each token."""

from dataclasses import dataclass

from skerry.ops import Linear, Norm, Ops, T
from skerry.ops.attention import LatentHeads


@dataclass(frozen=True)
class LatentAttention:
    query: Linear
    query_expansion: tuple[Norm, Linear] | None  # where queries are compressed too
    compression: Linear
    heads: LatentHeads
    output: Linear

    def forward(self, ops: Ops[T], x: T) -> T:
        queries, compressed = ops.linear(x, self.query, self.compression)
        if self.query_expansion:
            norm, expansion = self.query_expansion
            queries = ops.linear(ops.norm(queries, norm), expansion)[0]
        return ops.linear(ops.attend_latent(queries, compressed, self.heads), self.output)[0]
