"""What a step costs on the CPU, in the bytes that memory could deliver in the same time."""

from collections import Counter

from skerry.backends.cpu.kernels.activations import Floats, encoding_for
from skerry.backends.cpu.kernels.tiles import layout_of
from skerry.backends.cpu.vector import best_instruction_set
from skerry.cache.state import RecurrentState
from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts
from skerry.ops import Heads
from skerry.ops.attention import Index
from skerry.weights import Weight

# Bytes for a multiply-add, fitted to Granite on one core. With more, arithmetic is cheaper and drafts pay sooner.
_INTEGER_PRODUCT, _FLOAT_PRODUCT = 0.13, 0.35
_DISK_BYTE = 20.0
_NOVELTY = 0.7  # n neighbouring tokens fire as many experts as n ** this independent ones would; 0.65 on Granite
_STATE_PRODUCTS = 8  # on each float of a recurrent state: four for a drafted token, and four more once it is kept


class StepCost:
    """A step reads its weights once, each sequence's cache once, and does each row's arithmetic."""

    def __init__(self, decoder: Decoder, pool_bytes: int | None = None) -> None:
        shares = {
            weight: layer.routing.active / layer.routing.experts
            for layer in find(decoder, RoutedExperts)
            for weight in find(layer.experts, Weight)
        }
        sizes = {each: each.nbytes for each in find((decoder.blocks, decoder.head), Weight) if not each.stays_in_file}
        absent = max(1 - pool_bytes / sum(map(sizes.__getitem__, shares)), 0) if pool_bytes and shares else 0
        self._bytes = Counter[float]()  # by the share of them that one row reads
        self._row, isa = 0.0, best_instruction_set()
        for weight, size in sizes.items():
            share = shares.get(weight, 1.0)
            self._bytes[share] += round(size * (1 + absent * _DISK_BYTE if weight in shares else 1))
            if len(weight.shape) > 1:
                in_floats = isinstance(encoding_for(layout_of(weight.format), isa), Floats)
                self._row += share * weight.size * (_FLOAT_PRODUCT if in_floats else _INTEGER_PRODUCT)

        states = sum(state.bytes_per_sequence for state in find(decoder, RecurrentState))
        self.rollback = 2.0 * states  # for a sequence with a draft: a second pass, which reads and writes
        self._row += states / 4 * _STATE_PRODUCTS * _FLOAT_PRODUCT
        indexed = max((index.blocks * index.block_tokens for index in find(decoder, Index)), default=0)
        self._cache_bytes, self._cache_products = Counter[int](), Counter[int]()  # by how many tokens a layer reads
        for heads in find(decoder, Heads):
            cache = heads.cache
            reach = indexed if cache.index else heads.window or decoder.context
            self._cache_bytes[reach] += cache.entry_bytes
            self._cache_products[reach] += heads.queries * (cache.head_size + cache.value_size)

    def weights(self, rows: int) -> float:
        """Each row brings in more experts, until all are read."""
        return sum(size * (1 - (1 - share) ** rows**_NOVELTY) for share, size in self._bytes.items())

    def sequence(self, depth: int) -> float:
        return self.rollback + sum(size * min(depth, reach) for reach, size in self._cache_bytes.items())

    def row(self, depth: int) -> float:
        products = sum(count * min(depth, reach) for reach, count in self._cache_products.items())
        return self._row + products * _FLOAT_PRODUCT
