"""Attention, one sequence at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from skerry.backends.torch.ops.rows import RowOps
from skerry.ops import Heads, Rotation


class AttentionOps(RowOps):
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
            if heads.window and heads.window < len(entries):
                visible = visible.triu(len(entries) - len(new) + 1 - heads.window)
            mask = visible
            if heads.sinks:  # one more token, of zeros, whose score comes from the mask alone
                sinks = self.weights.floats(heads.sinks)[:, None, None].expand(-1, len(new), 1)
                mask = torch.cat((visible.float().log().expand(heads.queries, -1, -1), sinks), -1)
                keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
            result = scaled_dot_product_attention(
                new.transpose(0, 1)[None], keys, values, mask, scale=heads.score_scale, enable_gqa=True
            )
            mixed.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(mixed)

    def _rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        """x is [tokens, heads, head size]."""
        cos, sin = torch.from_numpy(rotation.table(self.positions)).to(self.device).split(1, 1)
        turning, rest = x.tensor_split([2 * len(rotation.frequencies)], -1)
        pairs, axis = ((-1, 2), -1) if rotation.interleaved else ((2, -1), -2)
        first, second = turning.unflatten(-1, pairs).unbind(axis)
        turned = torch.stack((first * cos - second * sin, second * cos + first * sin), axis)
        return torch.cat((turned.flatten(-2), rest), -1)
