"""Grouped-query attention with rotary positions."""

from dataclasses import dataclass

from skerry.ops import Heads, Linear, Norm, Ops, T


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: Heads
    query_norm: Norm | None = None  # over all heads at once; `heads` has those over each
    key_norm: Norm | None = None
    gated: bool = False  # whether each head's query is followed by the logits of a gate on its output

    def forward(self, ops: Ops[T], x: T) -> T:
        queries, keys, values = ops.linear(x, self.query, self.key, self.value)
        if self.gated:
            size = self.query.weight.shape[0] // (2 * self.heads.queries)
            queries, gates = ops.split(queries, size, size)
        if self.query_norm and self.key_norm:
            queries, keys = ops.norm(queries, self.query_norm), ops.norm(keys, self.key_norm)
        mixed = ops.attend(ops.rotate_and_cache(queries, keys, values, self.heads), self.heads)
        return ops.linear(ops.gate(mixed, gates, "sigmoid") if self.gated else mixed, self.output)[0]
