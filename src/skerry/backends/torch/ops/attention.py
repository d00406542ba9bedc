"""Attention, one sequence at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from skerry.backends.torch.ops.rows import RowOps
from skerry.backends.torch.rotation import rotate
from skerry.ops import Heads, Rotation
from skerry.ops.attention import Index, LatentHeads


class AttentionOps(RowOps):
    def rotate_and_cache(self, queries: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
        queries, keys, values = (x.unflatten(1, (-1, heads.cache.head_size)) for x in (queries, keys, values))
        queries = self._rotate(self.norm(queries, heads.query_norm) if heads.query_norm else queries, heads.rotation)
        keys = self._rotate(self.norm(keys, heads.key_norm) if heads.key_norm else keys, heads.rotation)
        self.cache.write(heads.cache, self.chunks, torch.stack((keys, values), 1).split(self.lengths), heads.rotation)
        return queries.flatten(1)

    def attend(self, queries: Tensor, heads: Heads) -> Tensor:
        return self._attend(queries, heads, [None] * len(self.chunks))

    def attend_latent(self, queries: Tensor, compressed: Tensor, latent: LatentHeads) -> Tensor:
        heads, (_, rank, own) = latent.heads, latent.keys.shape
        shared = self._rotate(compressed[:, None, rank:], heads.rotation)
        entries = torch.cat((self.norm(compressed[:, None, :rank], latent.norm), shared), -1)
        self.cache.write(heads.cache, self.chunks, entries[:, None].split(self.lengths), heads.rotation)
        queries = queries.unflatten(1, (heads.queries, -1))
        absorbed = torch.einsum("thc,hlc->thl", queries[..., :own], self.weights.floats(latent.keys))
        queries = torch.cat((absorbed, self._rotate(queries[..., own:], heads.rotation)), -1)
        mixed = self.attend(queries.flatten(1), heads).unflatten(1, (heads.queries, -1))
        return torch.einsum("thl,hvl->thv", mixed[..., :rank], self.weights.floats(latent.values)).flatten(1)

    def attend_indexed(
        self, queries: Tensor, index_queries: Tensor, index_keys: Tensor, heads: Heads, index: Index
    ) -> Tensor:
        stored = heads.cache.index
        assert stored
        self.cache.write(stored, self.chunks, index_keys.split(self.lengths), heads.rotation)
        asking = self._rotate(
            self.norm(index_queries.unflatten(1, (-1, stored.size)), index.query_norm), heads.rotation
        )
        sequences = zip(asking.split(self.lengths), self.cache.read(stored, self.chunks, heads.rotation), strict=True)
        return self._attend(queries, heads, [self._choose(*pair, heads.rotation, index) for pair in sequences])

    def _choose(self, queries: Tensor, keys: Tensor, rotation: Rotation, index: Index) -> Tensor:
        """Whether each of the last tokens, whose queries these are, may read each token of the sequence."""
        size, whole = index.block_tokens, len(keys) // index.block_tokens
        pooled = self.norm(keys[: whole * size].unflatten(0, (whole, size)).mean(1, keepdim=True), index.key_norm)
        scores = (queries @ self._rotate(pooled, rotation, np.arange(whole) * size)[:, 0].T).relu().sum(1)
        ends = torch.arange(len(keys) - len(queries), len(keys), device=self.device) + 1
        unfinished = torch.arange(whole + 1, device=self.device) >= ends[:, None] // size
        ranked = pad(scores, (0, 1)).masked_fill(unfinished, -torch.inf).argsort(dim=-1, descending=True, stable=True)
        return unfinished.scatter(1, ranked[:, : index.blocks], True).repeat_interleave(size, 1)[:, : len(keys)]

    def _attend(self, queries: Tensor, heads: Heads, choices: Sequence[Tensor | None]) -> Tensor:
        mixed = []
        asking = queries.unflatten(1, (heads.queries, -1)).split(self.lengths)
        cached = self.cache.read(heads.cache, self.chunks, heads.rotation)
        for new, entries, chosen in zip(asking, cached, choices, strict=True):
            keys, values = (entries[None, :, part].transpose(1, 2) for part in (0, -1))  # a latent is both
            visible = new.new_ones((len(new), len(entries)), dtype=torch.bool).tril(len(entries) - len(new))
            if heads.window and heads.window < len(entries):
                visible = visible.triu(len(entries) - len(new) + 1 - heads.window)
            mask = visible = visible if chosen is None else visible & chosen
            if heads.sinks:  # one more token, of zeros, whose score comes from the mask alone
                sinks = self.weights.floats(heads.sinks)[:, None, None].expand(-1, len(new), 1)
                mask = torch.cat((visible.float().log().expand(heads.queries, -1, -1), sinks), -1)
                keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
            result = scaled_dot_product_attention(
                new.transpose(0, 1)[None], keys, values, mask, scale=heads.score_scale, enable_gqa=True
            )
            mixed.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(mixed)

    def _rotate(self, x: Tensor, rotation: Rotation, positions: np.ndarray | None = None) -> Tensor:
        """x is [tokens, heads, head size], at the step's positions unless others are given."""
        table = rotation.table(self.positions if positions is None else positions)
        return rotate(x, torch.from_numpy(table).to(self.device)[:, None], rotation.interleaved)
