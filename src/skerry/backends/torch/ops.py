"""`Ops` in plain torch. skerry.ops says what each operation means."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from skerry.backends.torch.cache import Cache, NoCache
from skerry.backends.torch.weights import TorchWeights
from skerry.executor import Chunk
from skerry.ops import Feedforward, Heads, Linear, Norm, Rotation, Routes, Routing
from skerry.weights import Weight

_DECODED_AT_ONCE = 1 << 22  # weights; a large head never exists as floats all at once


class TorchOps:
    """One step's operations. Without a cache, each chunk is a whole sequence, and gradients flow through it."""

    def __init__(self, weights: TorchWeights, chunks: Sequence[Chunk], cache: Cache | None = None) -> None:
        self.weights = weights
        self.chunks = chunks
        self.cache = cache or NoCache()
        self.device = weights.device
        self.lengths = [len(chunk.tokens) for chunk in chunks]
        self.positions = np.concatenate([chunk.start + np.arange(len(chunk.tokens)) for chunk in chunks])

    def embed(self, table: Weight, scale: float) -> Tensor:
        tokens = torch.tensor([int(token) for chunk in self.chunks for token in chunk.tokens], device=self.device)
        return self.weights.floats(table, (tokens,)) * scale

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * self.weights.floats(norm.weight)

    def add(self, x: Tensor, branch: Tensor, scale: float) -> Tensor:
        return x + branch * scale

    def linear(self, x: Tensor, *linears: Linear) -> tuple[Tensor, ...]:
        return tuple(self._product(x, linear) for linear in linears)

    def feedforward(self, x: Tensor, feedforward: Feedforward) -> Tensor:
        return self._gated(x, feedforward)

    def route(self, logits: Tensor, routing: Routing) -> Routes[Tensor]:
        largest, experts = logits.sort(dim=-1, descending=True, stable=True)  # topk breaks ties as it likes
        return Routes(routing, experts[:, : routing.active].int(), largest[:, : routing.active].softmax(-1))

    def experts(self, x: Tensor, routes: Routes[Tensor], experts: Feedforward) -> Tensor:
        total = torch.zeros_like(x)
        for expert in routes.experts.unique().tolist():
            tokens, ranks = torch.where(routes.experts == expert)
            total.index_add_(0, tokens, self._gated(x[tokens], experts, expert) * routes.weights[tokens, ranks, None])
        return total

    def rotate_and_cache(self, queries: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
        queries, keys, values = (x.unflatten(1, (-1, heads.cache.head_size)) for x in (queries, keys, values))
        queries = self._rotate(self.norm(queries, heads.query_norm) if heads.query_norm else queries, heads.rotation)
        keys = self._rotate(self.norm(keys, heads.key_norm) if heads.key_norm else keys, heads.rotation)
        self.cache.write(heads.cache, self.chunks, torch.stack((keys, values), 1).split(self.lengths))
        return queries.flatten(1)

    def attend(self, queries: Tensor, heads: Heads) -> Tensor:
        mixed = []
        asking = queries.unflatten(1, (heads.queries, -1)).split(self.lengths)
        for new, entries in zip(asking, self.cache.read(heads.cache, self.chunks), strict=True):
            keys, values = entries.permute(1, 2, 0, 3)[:, None]  # each [1, heads, tokens, head size]
            visible = new.new_ones((len(new), len(entries)), dtype=torch.bool).tril(len(entries) - len(new))
            result = scaled_dot_product_attention(
                new.transpose(0, 1)[None], keys, values, visible, scale=heads.score_scale, enable_gqa=True
            )
            mixed.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(mixed)

    def outputs(self, x: Tensor) -> Tensor:
        pieces = zip(x.split(self.lengths), self.chunks, strict=True)
        return torch.cat([rows[len(rows) - chunk.outputs :] for rows, chunk in pieces])

    def on_host(self, x: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        return torch.tensor(function(x.numpy(force=True).copy()), dtype=torch.float32, device=self.device)

    def _product(self, x: Tensor, linear: Linear, *expert: int) -> Tensor:
        rows, columns = linear.weight.shape[-2:]
        step = max(1, _DECODED_AT_ONCE // columns)
        tiles = (self.weights.floats(linear.weight, (*expert, slice(row, row + step))) for row in range(0, rows, step))
        y = torch.cat([x @ tile.T for tile in tiles], -1)
        return (y + self.weights.floats(linear.bias, expert) if linear.bias else y) * linear.scale

    def _gated(self, x: Tensor, parts: Feedforward, *expert: int) -> Tensor:
        inner = silu(self._product(x, parts.gate, *expert)) * self._product(x, parts.up, *expert)
        return self._product(inner, parts.down, *expert)

    def _rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        """x is [tokens, heads, head size]."""
        cos, sin = torch.from_numpy(rotation.table(self.positions)).to(self.device).split(1, 1)
        turning, rest = x.tensor_split([2 * len(rotation.frequencies)], -1)
        pairs, axis = ((-1, 2), -1) if rotation.interleaved else ((2, -1), -2)
        first, second = turning.unflatten(-1, pairs).unbind(axis)
        turned = torch.stack((first * cos - second * sin, second * cos + first * sin), axis)
        return torch.cat((turned.flatten(-2), rest), -1)
