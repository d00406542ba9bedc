"""QK-norm, RoPE and the cache write in one pass."""

from dataclasses import dataclass

from skerry.backends.cpu.kernels.pages import Paged, values_after
from skerry.backends.cpu.kernels.rows import inverse_rms, vectors
from skerry.backends.cpu.vector import Kernel, Pointer, Value, address, f32, fma, integer, real, to_half, u16
from skerry.cache.layout import PAGE_TOKENS


@dataclass(frozen=True)
class RotationShape:
    group: int  # query heads for each cached head
    head_size: int
    pairs: int
    interleaved: bool
    query_norm: bool
    key_norm: bool
    keys_by_token: bool = False


class Rotate(Paged):
    queries = address()
    queries_stride = integer()
    keys_in = address()
    keys_in_stride = integer()
    values = address()
    values_stride = integer()
    output = address()
    output_stride = integer()
    turns = address(f32)  # [position, 2, pairs]
    query_norm = address(f32)
    query_epsilon = real()
    key_norm = address(f32)
    key_epsilon = real()


def rotate_and_cache(k: Kernel, shape: RotationShape) -> None:
    """One item is one cached head, with its query heads, for one span."""
    stage, size = Rotate(k.pointer()), shape.head_size
    head, span = stage.head_and_span(k.integer())
    key, halves = k.scratch(f32, size), k.scratch(u16, size)
    with k.loop(span.count) as offset:
        token, position = span.first + offset, span.position + offset
        turns = stage.turns + position * (2 * shape.pairs)
        with k.loop(head * shape.group, (head + 1) * shape.group) as query_head:
            query = (stage.queries + token * stage.queries_stride).cast(f32) + query_head * size
            output = (stage.output + token * stage.output_stride).cast(f32) + query_head * size
            copy_normed(k, query, output, size, (stage.query_norm, stage.query_epsilon) if shape.query_norm else None)
            rotate(k, output, turns, shape.pairs, shape.interleaved)
        source = (stage.keys_in + token * stage.keys_in_stride).cast(f32) + head * size
        copy_normed(k, source, key, size, (stage.key_norm, stage.key_epsilon) if shape.key_norm else None)
        rotate(k, key, turns, shape.pairs, shape.interleaved)

        keys, place = stage.keys(span.pages[position // PAGE_TOKENS], head, size), position % PAGE_TOKENS
        value = (stage.values + token * stage.values_stride).cast(f32) + head * size
        for channel, lanes in vectors(k, size):
            ((keys + place * size if shape.keys_by_token else halves) + channel).store(
                to_half((key + channel).load(lanes))
            )
            (values_after(keys, size) + place * size + channel).store(to_half((value + channel).load(lanes)))
        if not shape.keys_by_token:
            with k.loop(size) as channel:
                keys[channel * PAGE_TOKENS + place] = halves[channel]


def copy_normed(k: Kernel, source: Pointer, target: Pointer, size: int, norm: tuple[Pointer, Value] | None) -> None:
    factors = norm and (inverse_rms(k, source, size, norm[1]), norm[0])
    for channel, lanes in vectors(k, size):
        x = (source + channel).load(lanes)
        (target + channel).store(x * factors[0] * (factors[1] + channel).load(lanes) if factors else x)


def rotate(k: Kernel, head: Pointer, turns: Pointer, pairs: int, interleaved: bool) -> None:
    for pair, lanes in vectors(k, pairs):
        cosine, sine = (turns + pair).load(lanes), (turns + pairs + pair).load(lanes)
        if interleaved:
            both = (head + pair * 2).load(2 * lanes)
            x, y = both[0::2], both[1::2]
        else:
            x, y = (head + pair).load(lanes), (head + pairs + pair).load(lanes)
        x, y = fma(x, cosine, -(y * sine)), fma(y, cosine, x * sine)
        if interleaved:
            (head + pair * 2).store(x.take([i // 2 + i % 2 * lanes for i in range(2 * lanes)], y))
        else:
            (head + pair).store(x)
            (head + pairs + pair).store(y)
