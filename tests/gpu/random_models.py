"""Random models of any shape and format, built straight from the layers. The GPU benchmark uses them too."""

import math
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from skerry.cache.layout import KeysAndValues
from skerry.checkpoints.checkpoint import StoredTensor
from skerry.formats import FORMATS, GGUF_FORMATS, BlockFormat, dequantize, row_bytes
from skerry.layers.attention import Attention
from skerry.layers.decoder import Block, Decoder, Embedding, Head
from skerry.layers.feedforward import Mlp, RoutedExperts
from skerry.ops import Feedforward, Heads, Linear, Norm, Rotation, Routing
from skerry.weights import Weight
from tests.blocks import random_stored


class RandomWeights:
    """Weights that are windows on one file of random blocks for each format, so that a huge model takes little disk."""

    def __init__(self, folder):
        self.folder = folder
        self.rng = np.random.default_rng(0)
        self.pools = {}

    def weight(self, name, *shape):
        """Its values have a root mean square of about 1 / 32."""
        format, size = FORMATS[name], math.prod(shape)
        if name not in self.pools or self.pools[name][1] < size:
            pool_size = 256 * (size // 200 + 64)
            stored = random_stored(format, min(pool_size // 256, 30011), 256, self.rng)  # a prime, as it repeats
            factor = 1 / 32 / np.sqrt(np.mean(dequantize(format, stored[:256]) ** 2))
            if isinstance(format, BlockFormat):
                for offset in {format.d_offset, format.dmin_offset} - {None}:
                    stored.reshape(-1, format.block_bytes).view(np.float16)[:, offset // 2] *= factor
            else:
                stored = (stored.view(format.dtype) * factor).astype(format.dtype).view(np.uint8)
            self.pools[name] = self.folder / f"{name}-{pool_size}", pool_size
            np.tile(stored, (-(-pool_size // 256 // len(stored)), 1)).tofile(self.pools[name][0])
        path, pool_size = self.pools[name]
        offset = row_bytes(format, int(self.rng.integers(pool_size - size + 1)))
        return Weight(name, name, "mlp", None, shape, (StoredTensor(name, format, shape, path, offset),))

    def stored(self, formats, *shape):
        """A weight in any formats, by name or description: one for each expert, or one for all. It is not scaled."""
        formats = [GGUF_FORMATS.get(format, format) for format in formats]
        parts, own = [], shape[1:] if len(formats) > 1 else shape
        for format in formats:
            path = self.folder / f"part-{self.rng.integers(1 << 62)}"
            random_stored(format, math.prod(own[:-1]), own[-1], self.rng).tofile(path)
            parts.append(StoredTensor("part", format, own, path, 0))
        return Weight("part", "part", "mlp", None, shape, tuple(parts))

    def linear(self, name, *shape, bias=False, scale=1.0):
        return Linear(self.weight(name, *shape), self.weight("F32", *shape[:-1]) if bias else None, scale)

    def feedforward(self, names, *shape, bias=False):
        """`shape` is the gate's, and `names` are the formats of the gate, up and down."""
        shapes = shape, shape, (*shape[:-2], shape[-1], shape[-2])
        return Feedforward(*(self.linear(name, *shape, bias=bias) for name, shape in zip(names, shapes, strict=True)))

    def norm(self, size):
        path = self.folder / f"norm-{self.rng.integers(1 << 62)}"
        self.rng.uniform(0.5, 1.5, size).astype(np.float32).tofile(path)
        stored = StoredTensor("norm", FORMATS["F32"], (size,), path, 0)
        return Norm(Weight("norm", "norm", "norm", None, (size,), (stored,)), 1e-6)

    def heads(self, layer, queries, cached, size, norms=False, turned=None, interleaved=False, magnitude=1.0):
        pairs = (turned or size) // 2
        rotation = Rotation(tuple(1e4 ** (-pair / pairs) for pair in range(pairs)), interleaved, magnitude)
        gains = (self.norm(size), self.norm(size)) if norms else ()
        return Heads(queries, KeysAndValues(layer, cached, size), rotation, size**-0.5, *gains)


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    inner: int
    queries: int
    cached: int
    head_size: int
    vocabulary: int
    experts: int = 0
    active: int = 0
    head_norms: bool = False
    tied: bool = False
    bias: bool = False


QWEN3_30B_A3B = Sizes(48, 2048, 768, 32, 4, 128, 151936, experts=128, active=8, head_norms=True)
GRANITE_1B_A400M = Sizes(24, 1024, 512, 16, 8, 64, 49155, experts=32, active=8, tied=True)


def random_decoder(weights, sizes, usual="Q4_K", finer="Q6_K"):
    """As in Q4_K_M, the head takes the finer format, and so do values and down projections in half of the blocks."""
    width, bias = sizes.width, sizes.bias
    queries, cached = sizes.queries * sizes.head_size, sizes.cached * sizes.head_size

    def block(layer):
        varied = usual if layer % 2 else finer
        attention = Attention(
            weights.linear(usual, queries, width, bias=bias),
            weights.linear(usual, cached, width, bias=bias),
            weights.linear(varied, cached, width, bias=bias),
            weights.linear(usual, width, queries),
            weights.heads(layer, sizes.queries, sizes.cached, sizes.head_size, sizes.head_norms),
        )
        if sizes.experts:
            experts = weights.feedforward((usual, usual, varied), sizes.experts, sizes.inner, width, bias=bias)
            router = weights.linear("F32", sizes.experts, width)
            feedforward = RoutedExperts(router, Routing(sizes.experts, sizes.active), experts)
        else:
            feedforward = Mlp(weights.feedforward((usual, usual, varied), sizes.inner, width, bias=bias))
        return Block(weights.norm(width), attention, weights.norm(width), feedforward, 0.25)

    head = weights.linear(finer, sizes.vocabulary, width, scale=0.5)
    table = head.weight if sizes.tied else weights.weight(usual, sizes.vocabulary, width)
    blocks = tuple(block(layer) for layer in range(sizes.layers))
    return Decoder(Embedding(table, 32.0), blocks, Head(weights.norm(width), head), 1 << 17)
