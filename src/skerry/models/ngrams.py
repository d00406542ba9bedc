"""Builds n-gram embedding layers.

llama.cpp takes one in a model. With more, the header's lists of hashing constants run on from layer to layer, and each
further table is named after its block.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from skerry.layers.streams import NgramEmbedding
from skerry.models import delta
from skerry.models.builder import Builder
from skerry.models.names import Name
from skerry.models.settings import COUNT, SIZE, Setting, count, list_of, one_or_list_of
from skerry.models.streams import STREAMS, stream_norm
from skerry.ops import NgramTable
from skerry.weights import Weight

_MOST_LAYERS, _LONGEST_NGRAM, _MOST_HEADS = 32, 16, 64
_LLAMA_CPP_LONGEST, _LLAMA_CPP_HEADS = 8, 64  # the heads of all lengths together
_WORDS = list_of(count(2**64 - 1, least=0), longest=_MOST_LAYERS * _LONGEST_NGRAM * _MOST_HEADS)

LAYERS_FROM_ONE = Setting("ple_layer_ids", None, list_of(SIZE, _MOST_LAYERS))
LAYERS = Setting(None, "ple.layers", list_of(COUNT, _MOST_LAYERS))
LONGEST = Setting("ngram_size", "ple.ngram_size", count(_LONGEST_NGRAM, least=2))
HEADS = Setting("heads_per_ngram", "ple.heads_per_ngram", count(_MOST_HEADS))
TAPS = Setting("ple_conv_kernel_size", "ple.conv_kernel", delta.TAP_COUNTS)
WIDTH = Setting("ple_embed_dim", None, SIZE)
COLUMNS = Setting(None, "embedding_length_per_layer_input", SIZE)
END_TOKENS = Setting("eos_token_id", None, one_or_list_of(COUNT))
END_OF_TEXT = Setting(None, "ple.eos_token_id", COUNT)
MULTIPLIERS = Setting(None, "ple.layer_multipliers", _WORDS)
SIZES = Setting(None, "ple.head_vocab_sizes", _WORDS)
OFFSETS = Setting(None, "ple.head_offsets", _WORDS)

KEY = Name("ple.key_proj", "ple_key", "streams")
VALUE = Name("ple.value_proj", "ple_value", "streams")
NORMS = tuple(Name(f"ple.norm_{part}", f"ple_norm_{part}", "norm") for part in ("key", "query", "conv"))
CONVOLUTION = Name("ple.conv1d", "ple_conv1d", "streams")
_BUFFERS = (
    (MULTIPLIERS, "layer_multipliers"),
    (SIZES, "ngram_heads_vocab_sizes"),
    (OFFSETS, "ngram_heads_offsets"),
)


def ngram_layers(builder: Builder, recurrent: Sequence[bool]) -> dict[int, NgramEmbedding]:
    """By the block that each one starts."""
    settings = builder.settings
    stated = LAYERS if settings.is_gguf else LAYERS_FROM_ONE
    layers = sorted({layer - (not settings.is_gguf) for layer in settings.peek(stated) or ()})
    if not layers:
        return {}
    if layers[-1] >= builder.layers:
        settings.damaged(f"{settings.key(stated)} names a layer past the {builder.layers} that there are")
    settings.record(LAYERS, tuple(layers))
    if len(layers) > 1 or not recurrent[layers[0]]:  # llama.cpp takes one, in a block with delta attention
        builder.llama_cpp_ignores(LAYERS_FROM_ONE, tuple(layer + 1 for layer in layers))
    return {layer: _layer(builder, layer, _table(builder, layer, order)) for order, layer in enumerate(layers)}


def _layer(builder: Builder, layer: int, table: NgramTable) -> NgramEmbedding:
    settings = builder.settings
    streams = settings.get(STREAMS)
    key = builder.linear(KEY, layer, (streams * builder.width, table.width))
    value = builder.linear(VALUE, layer, (builder.width, table.width))
    key_norm, query_norm, convolution_norm = (stream_norm(builder, name, layer) for name in NORMS)
    taps, dilation = settings.get(TAPS), settings.get(LONGEST)
    convolution = delta.convolution(builder, CONVOLUTION, layer, streams * builder.width, taps, dilation)
    builder.llama_cpp_ignores(WIDTH, table.width, assumes=builder.width)
    if len(table.multipliers) > _LLAMA_CPP_LONGEST or len(table.sizes) > _LLAMA_CPP_HEADS:
        builder.llama_cpp_lacks(f"{len(table.sizes)} heads for n-grams of up to {len(table.multipliers)} tokens")
    return NgramEmbedding(streams, table, key, value, key_norm, query_norm, convolution_norm, convolution)


def _table(builder: Builder, layer: int, order: int) -> NgramTable:
    settings, module = builder.settings, f"model.layers.{layer}.ple.ple_embedding"
    longest = settings.get(LONGEST)
    heads = (longest - 1) * settings.get(HEADS)
    if not settings.is_gguf and settings.get(WIDTH, builder.width) % heads:
        settings.damaged(f"{settings.key(WIDTH)} ({settings.get(WIDTH, builder.width)}) does not suit {heads} heads")
    columns = settings.get(COLUMNS, None if settings.is_gguf else settings.get(WIDTH, builder.width) // heads)
    name = Name(f"{module}.ngram_embedding", f"blk.{layer}.ple_embd" if order else "per_layer_token_embd", "ngrams")
    weight = _rows(builder, name, columns)
    multipliers, sizes, offsets = (
        _constants(builder, setting, f"{module}.{buffer}", order, length)
        for (setting, buffer), length in zip(_BUFFERS, (longest, heads, heads), strict=True)
    )
    for size, offset in zip(sizes, offsets, strict=True) if weight.parts else ():
        if not 0 <= offset < offset + size <= weight.shape[0]:
            settings.damaged(f"a head takes {size} rows from {offset} on, but {weight.name} has {weight.shape[0]}")
    ends = () if settings.is_gguf else settings.get(END_TOKENS)
    if not (ends or settings.is_gguf):
        settings.damaged(f"{settings.key(END_TOKENS)} is empty")
    return NgramTable(weight, multipliers, sizes, offsets, settings.get(END_OF_TEXT, ends[0] if ends else None))


def _rows(builder: Builder, name: Name, columns: int) -> Weight:
    """The table, whole or from the shards in which it is published. Only its tensors say how many rows it has."""
    tensors, names = builder.tensors, [f"{name.gguf if builder.settings.is_gguf else name.huggingface}.weight"]
    if not tensors.has(name) and not builder.settings.is_gguf:
        shards = (f"{name.huggingface}.shard_{index}.weight" for index in itertools.count())
        names = list(itertools.takewhile(tensors.shape, shards)) or names
    shapes = {stored: ((tensors.shape(stored) or (1,))[0], columns) for stored in names}
    shape = (sum(rows for rows, _ in shapes.values()), columns)
    return tensors.made(name, None, shape, lambda: itertools.starmap(tensors.take, shapes.items()))


def _constants(
    builder: Builder, setting: Setting[tuple[int, ...]], buffer: str, order: int, length: int
) -> tuple[int, ...]:
    """As int64. GGUF has them in its header, as uint64, and Hugging Face files have them as tensors."""
    settings = builder.settings
    if settings.is_gguf:
        words = np.array((settings.peek(setting) or ())[order * length :][:length], np.uint64).view(np.int64)
        if len(words) < length:
            settings.damaged(f"{settings.key(setting)} has fewer than {(order + 1) * length} items")
    else:
        words = builder.tensors.integers(buffer, length)
    settings.record(setting, (*settings.used.get(setting, ()), *words.view(np.uint64)))
    return tuple(words.tolist())
