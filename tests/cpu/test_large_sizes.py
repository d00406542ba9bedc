"""Offsets beyond 32 bits, and the largest sizes that the kernels accept. Untouched memory costs nothing."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from skerry.backends.cpu.vector import runnable
from skerry.cache.layout import PAGE_TOKENS
from skerry.executor import Chunk
from skerry.ops import Convolution, Routing
from tests.cpu import test_attention, test_routing
from tests.cpu.harness import LIMITS, Recorded, assert_close

ISA = runnable()[-1]
lazy_memory = pytest.mark.skipif(sys.platform != "linux", reason="reserves more memory than the machine may have")


@lazy_memory
def test_pages_and_slots_that_lie_beyond_4_gib(store, rng):
    layer = test_attention.Layer(store, rng, *test_attention.SHAPES[0])
    convolution, inputs = Convolution.over(256, store.floats(rng.normal(size=(256, 4)))), layer.inputs(rng, 150)
    pages, slots = (9 << 30) // layer.heads.cache.page_bytes, (5 << 30) // convolution.state.bytes_per_sequence

    def forward(ops, *inputs):
        return ops.convolve(layer.forward(ops, *inputs), convolution)

    run = Recorded(ISA, forward, layer.widths, [layer.heads], limits=replace(LIMITS, pages=pages, slots=slots))
    expected, far = run(*inputs), [pages - 1, pages // 2, pages // 4]
    for rows in (slice(0, 149), slice(149, 150)):
        chunk = Chunk([0] * (rows.stop - rows.start), rows.start, far, 0, slots - 1)
        np.testing.assert_array_equal(run(*(x[rows] for x in inputs), chunks=[chunk]), expected[rows])
    assert all(run.pages(layer.heads)[page].any() for page in far)


def test_a_position_beyond_a_million(store, rng):
    layer, start = test_attention.Layer(store, rng, 2, 2, 64, 1, False, False, 37), (1 << 20) + 192
    inputs, pages = layer.inputs(rng, 128), [0] * (start // PAGE_TOKENS - 1) + [1, 2, 3]
    run = Recorded(ISA, layer.forward, layer.widths, [layer.heads], limits=replace(LIMITS, context=start + 128))
    run(*(x[:127] for x in inputs), chunks=[Chunk([0] * 127, start, pages, 0)])
    found = run(*(x[127:] for x in inputs), chunks=[Chunk([0], start + 127, pages, 0)])
    assert_close(found, layer.expected(*inputs)[127:], 5e-3)  # a rotation shows only the distance between tokens


def test_the_most_experts(store, rng):
    routing, logits = Routing(4096, 256), rng.standard_normal((3, 4096), np.float32)
    found = Recorded(ISA, lambda ops, x: ops.route(x, routing).experts, [4096])(logits)
    np.testing.assert_array_equal(found, [test_routing.expected(routing, row.astype(float), 0)[0] for row in logits])


def test_the_widest_heads_in_the_largest_group(store, rng):
    layer = test_attention.Layer(store, rng, 1, 256, 2048, 1024, False, True)
    inputs, limits = layer.inputs(rng, 2), replace(LIMITS, step_tokens=2, pages=1)
    run = Recorded(ISA, layer.forward, layer.widths, [layer.heads], span_tokens=1, limits=limits)
    assert_close(run(*inputs, chunks=[Chunk([0, 0], 0, [0], 0)]), layer.expected(*inputs), 5e-3)
