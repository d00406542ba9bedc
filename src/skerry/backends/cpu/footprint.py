"""The memory that running on the CPU takes beside the stored weights and the cache, worked out before loading."""

import math
from collections.abc import Iterable

from skerry.backends.cpu.descriptor import most_shared_spans, span_tokens
from skerry.backends.cpu.kernels.attention import SECTION_TOKENS
from skerry.backends.cpu.kernels.softmax import state_floats
from skerry.backends.cpu.kernels.tiles import GROUP, round_up
from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.paged_cache import page_bytes
from skerry.backends.cpu.vector import best_instruction_set
from skerry.cache.layout import PAGE_TOKENS
from skerry.executor import STEP_DRAFTS
from skerry.formats import FloatFormat, GroupedFormat
from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts
from skerry.ops import Convolution, DeltaRule, Feedforward, Heads, Linear
from skerry.ops.attention import Index, LatentHeads
from skerry.weights import Weight

_ENCODED = 0.36  # of a row of floats, once it is int8 with scales and sums
_PYTHON_BYTES_PER_TOKEN = 176  # its place in lists of ids and pages, and in the index for drafts


def packed_bytes(weights: Iterable[Weight]) -> int:
    """Matrices as panels, and the rest as the floats that kernels read."""
    packing = PackedWeights(best_instruction_set())
    return sum(
        4 * weight.size if len(weight.shape) < 2 or weight.name.endswith("bias") else packing.plan(weight).nbytes
        for weight in weights
    )


def column_order_bytes(weights: Iterable[Weight]) -> int:
    """Act-order checkpoints keep each matrix's order of columns, even while the matrix is in its file."""
    formats = (part.format for weight in weights for part in weight.parts)
    return sum(4 * format.columns for format in formats if isinstance(format, GroupedFormat) and format.column_groups)


def step_bytes_per_token(decoder: Decoder) -> int:
    """At least what a recorded step's buffers take. Only buffers of one size share memory, so sizes add up."""
    active = {layer.experts: layer.routing.active for layer in find(decoder, RoutedExperts)}
    feedforwards = find(decoder.blocks, Feedforward)
    most: dict[object, float] = {}
    for feedforward in feedforwards:
        copies = active.get(feedforward, 1)
        key = (copies, feedforward.gate.weight.shape)
        most[key] = max(most.get(key, 0), copies * _feedforward_floats(feedforward))
    counted = set(find(tuple(feedforwards), Linear))
    for linear in find(decoder.blocks, Linear):
        if linear not in counted:  # its output is also split, rotated, attended over and encoded
            most[linear.weight.shape[-2]] = 3 * _row(linear.weight.shape[-2])
    for latent in find(decoder.blocks, LatentHeads):
        sizes = (latent.heads.cache.head_size, *latent.keys.shape[1:], latent.values.shape[1])
        most[sizes] = latent.heads.queries * sum(map(_row, sizes))
    for index in find(decoder.blocks, Index):
        most["chosen", index.blocks] = _row(index.blocks + 1)
    return math.ceil(4 * (4 * _row(decoder.state_width) + sum(most.values())))


def draft_bytes(decoder: Decoder) -> int:
    """The inputs of drafted tokens, which recurrent operations put aside."""
    widths = [convolution.state.shape[1] for convolution in find(decoder.blocks, Convolution)]
    for rule in find(decoder.blocks, DeltaRule):
        widths += [*rule.widths, rule.decay_bias.size, rule.state.shape[0]]
    return 4 * STEP_DRAFTS * sum(map(_row, widths))


def _feedforward_floats(feedforward: Feedforward) -> float:
    inner, width = map(_row, feedforward.gate.weight.shape[-2:])
    floats = float(inner + width)
    for linear, columns in ((feedforward.gate, width), (feedforward.up, width), (feedforward.down, inner)):
        for format in {part.format.name: part.format for part in linear.weight.parts}.values():
            if linear is feedforward.down or isinstance(format, GroupedFormat):  # which may encode for each expert
                in_floats = isinstance(format, FloatFormat) or getattr(format, "element", None) == "e4m3"
                floats += columns * (1 if in_floats else _ENCODED)
    return floats


def _row(width: int) -> int:
    return round_up(width, GROUP) + 16


def context_bytes_per_token(decoder: Decoder, threads: int) -> int:
    """Beside its cache: padding, its cosines and sines, and the softmax states of threads that share a context."""
    layers = find(decoder.blocks, Heads)
    padding = page_bytes(layers) / PAGE_TOKENS - decoder.cache_bytes_per_token
    turns = sum(8 * len(rotation.frequencies) for rotation in {heads.rotation for heads in layers})
    span = span_tokens(layers)
    state = max((state_floats(span * heads.queries, heads.cache.value_size) for heads in layers), default=0)
    partials = 4 * state * most_shared_spans(threads) / SECTION_TOKENS
    return math.ceil(padding + turns + partials + _PYTHON_BYTES_PER_TOKEN)
