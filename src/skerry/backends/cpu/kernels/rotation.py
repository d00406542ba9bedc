"""QK-norm, RoPE and the cache write in one pass."""

from dataclasses import dataclass

from skerry.backends.cpu.kernels.codes import CodeWriter
from skerry.backends.cpu.kernels.loops import copy_normed, vectors
from skerry.backends.cpu.kernels.pages import Paged, values_after
from skerry.backends.cpu.kernels.rotary import rotate
from skerry.backends.cpu.vector import LINE_BYTES, Kernel, Pointer, Value, address, f32, real, strided, to_half, u16
from skerry.cache.codes import CodedHead
from skerry.cache.layout import PAGE_TOKENS

_TOKENS_AHEAD = 4


@dataclass(frozen=True)
class RotationShape:
    group: int  # query heads for each cached head
    head_size: int
    pairs: int
    interleaved: bool
    query_norm: bool
    key_norm: bool
    keys_by_token: bool = False
    codes: CodedHead | None = None


class Rotate(Paged):
    queries = strided(f32)
    keys_in = strided(f32)
    values = strided(f32)
    output = strided(f32)
    turns = address(f32)  # [position, 2, pairs]
    page_turns = address(f32)
    query_norm = address(f32)
    query_epsilon = real()
    key_norm = address(f32)
    key_epsilon = real()


def rotate_and_cache(k: Kernel, shape: RotationShape) -> None:
    """One item is one cached head, with its query heads, for one span."""
    stage, size = Rotate(k.pointer()), shape.head_size
    head, span = stage.head_and_span(k.integer())
    key = k.scratch(f32, size)
    with k.loop(span.count) as offset:
        token, position = span.first + offset, span.position + offset
        _prefetch(k, stage, shape, head, token + _TOKENS_AHEAD)
        turns = stage.turns + position * (2 * shape.pairs)
        with k.loop(head * shape.group, (head + 1) * shape.group) as query_head:
            query = stage.queries[token] + query_head * size
            output = stage.output[token] + query_head * size
            copy_normed(k, query, output, size, (stage.query_norm, stage.query_epsilon) if shape.query_norm else None)
            rotate(k, output, turns, shape.pairs, shape.interleaved)
        source = stage.keys_in[token] + head * size
        copy_normed(k, source, key, size, (stage.key_norm, stage.key_epsilon) if shape.key_norm else None)
        rotate(k, key, turns, shape.pairs, shape.interleaved)

        value = stage.values[token] + head * size
        page, place = span.pages[position // PAGE_TOKENS], position % PAGE_TOKENS
        if shape.codes:
            writer = CodeWriter(k, shape.codes, stage.head(page, head, shape.codes.page_words), place)
            writer.key(key, stage.page_turns, shape.pairs, shape.interleaved, by_token=shape.keys_by_token)
            writer.value(value)
        else:
            _store_halves(k, shape, key, value, stage.keys(page, head, size), place)


def _prefetch(k: Kernel, stage: Rotate, shape: RotationShape, head: Value, token: Value) -> None:
    """A head's pieces of the rows lie too far apart for the processor to foresee."""
    for rows, floats, write in (
        (stage.queries, shape.group * shape.head_size, False),
        (stage.keys_in, shape.head_size, False),
        (stage.values, shape.head_size, False),
        (stage.output, shape.group * shape.head_size, True),
    ):
        with k.loop(0, floats, LINE_BYTES // 4) as channel:
            (rows[token] + head * floats + channel).prefetch(write=write)


def _store_halves(k: Kernel, shape: RotationShape, key: Pointer, value: Pointer, keys: Pointer, place: Value) -> None:
    size = shape.head_size
    halves = keys + place * size if shape.keys_by_token else k.scratch(u16, size)
    for channel, lanes in vectors(k, size):
        (halves + channel).store(to_half((key + channel).load(lanes)))
        (values_after(keys, size) + place * size + channel).store(to_half((value + channel).load(lanes)))
    if not shape.keys_by_token:
        with k.loop(size) as channel:
            keys[channel * PAGE_TOKENS + place] = halves[channel]
