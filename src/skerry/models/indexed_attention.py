"""Builds indexed attention."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from skerry.cache.layout import IndexKeys
from skerry.layers.decoder import Decoder, Layer, find
from skerry.layers.indexed_attention import IndexedAttention, UnindexedAttention
from skerry.models.builder import Builder
from skerry.models.names import Name
from skerry.models.settings import Setting, count, one_or_list_of
from skerry.ops import Linear
from skerry.ops.attention import Index
from skerry.ops.limits import MOST_HEAD_CHANNELS, MOST_INDEX_HEADS
from skerry.weights import Part, picked_rows

_LONGEST_BLOCK = 1024

HEADS = Setting("indexer_n_heads", "attention.indexer.head_count", count(MOST_INDEX_HEADS))
KEY_HEADS = Setting("indexer_kv_heads", None, count(1))
HEAD_SIZE = Setting("indexer_head_dim", "attention.indexer.key_length", count(MOST_HEAD_CHANNELS))
BUDGET = Setting("indexer_budget", "attention.indexer.top_k", count(65536))  # a step keeps this for each token
BLOCK = Setting("indexer_compress_ratio", None, count(_LONGEST_BLOCK))
BLOCKS = Setting(None, "attention.compress_ratios", one_or_list_of(count(_LONGEST_BLOCK, least=0)))

QUERY = Name("self_attn.indexer.q_proj", "indexer.q_proj", "attention")
KEY = Name("self_attn.indexer.k_proj", "indexer.k_proj", "attention")
QUERY_AND_KEY = Name("self_attn.indexer.index_qk_proj", "indexer.qk_proj", "attention")  # not in GGUF
QUERY_NORM = Name("self_attn.indexer.q_layernorm", "indexer.q_norm", "norm")
KEY_NORM = Name("self_attn.indexer.k_layernorm", "indexer.k_norm", "norm")


def block_sizes(builder: Builder, recurrent: Sequence[bool]) -> tuple[int, ...]:
    """For each layer, the tokens in a block of its index, or 0 if it has none."""
    settings = builder.settings
    for setting in (HEADS, HEAD_SIZE, BUDGET):  # llama.cpp wants them even where no layer does
        settings.get(setting)
    settings.peek(KEY_HEADS)
    if settings.is_gguf:
        sizes = settings.each_layer(BLOCKS, builder.layers) or (0,) * builder.layers
    else:
        sizes = tuple(0 if has_state else settings.get(BLOCK) for has_state in recurrent)
    settings.record(BLOCKS, sizes)
    return sizes


def indexed_attention(builder: Builder, layer: int, block: int) -> Layer:
    settings, plain = builder.settings, builder.attention(layer, norms="head", gated=True)
    size, budget, rotated = settings.get(HEAD_SIZE), settings.get(BUDGET), 2 * len(plain.heads.rotation.frequencies)
    if rotated > size:
        settings.damaged(f"{settings.key(HEAD_SIZE)} is {size}, which is less than the {rotated} rotated channels")
    if block and budget % block:
        settings.damaged(f"{settings.key(BUDGET)} ({budget}) is not a multiple of the index's blocks of {block}")
    query, key = _projections(builder, layer, settings.get(HEADS) * size, size)
    norms = builder.norm(QUERY_NORM, layer, size), builder.norm(KEY_NORM, layer, size)
    if not block:
        return UnindexedAttention(plain, (query, key, *norms))
    if budget < builder.context:  # past the budget it reads up to a block more
        builder.llama_cpp_ignores(BLOCK, block, assumes=1)
    heads = replace(plain.heads, cache=replace(plain.heads.cache, index=IndexKeys(layer, size)))
    index = Index(block, budget // block, *norms)
    return IndexedAttention(plain.query, plain.key, plain.value, plain.output, heads, query, key, index)


def within_index(builder: Builder, decoder: Decoder) -> Decoder:
    """Without its block size an index cannot run. It would choose every token of a context that fits its budget."""
    settings, budget = builder.settings, builder.settings.get(BUDGET)
    if budget >= decoder.context or not find(decoder, UnindexedAttention):
        return decoder
    logging.getLogger("skerry").warning(
        f"{settings.origin}: {settings.key(BLOCKS)} gives the attention index no block size, so the context is limited "
        f"to the {budget} tokens that need no index. For a longer one, run skerry quantize on the original weights."
    )
    return replace(decoder, context=budget)


def _projections(builder: Builder, layer: int, queries: int, keys: int) -> tuple[Linear, Linear]:
    def linear(name: Name, first: int, rows: int) -> Linear:
        def parts() -> list[Part]:
            fused = name if builder.settings.is_gguf else QUERY_AND_KEY  # so that a GGUF is told what it lacks
            (both,) = builder.tensors.parts(fused, layer, (queries + keys, builder.width))
            return [picked_rows(both, first + np.arange(rows))]

        return Linear(builder.tensors.made(name, layer, (rows, builder.width), parts))

    return linear(QUERY, 0, queries), linear(KEY, queries, keys)
