from dataclasses import replace

import numpy as np
import pytest

from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.vector import runnable
from skerry.executor import Chunk
from skerry.formats import BF16, F16, F32, GGUF_FORMATS, GroupedFormat, InputRounding, grouped_rows
from skerry.ops import Feedforward, Linear, Routing
from tests.blocks import act_order, random_grouped, random_stored, rounded_input, stacked
from tests.cpu.harness import Recorded, assert_close
from tests.cpu.test_products import product, spread

WIDTH = 365


def w8a8(columns=WIDTH, **rounding):
    return GroupedFormat("int8", columns, columns, BF16, input_rounding=InputRounding(**rounding))


def four_bit(columns=WIDTH, seed=None):
    return GroupedFormat("int4", columns, 64, F16, True, None if seed is None else act_order(columns, 64, seed))


CASES = {
    "2 bits in sixteens": GroupedFormat("int2", WIDTH, 16, BF16, zero_points=True),
    "3 bits in 96s, act-order": GroupedFormat("int3", WIDTH, 96, F32, column_groups=act_order(WIDTH, 96, 0)),
    "4 bits": four_bit(),
    "4 bits, act-order": four_bit(seed=1),
    "4 bits in padded groups": replace(four_bit(), group=59),
    "8 bits in 48s": GroupedFormat("int8", WIDTH, 48, F16, zero_points=True),
    "dynamic": w8a8(),
    "dynamic with a zero": w8a8(symmetric=False),
    "static": w8a8(static=lambda: (0.02, 0)),
    "static with a zero": w8a8(symmetric=False, static=lambda: (0.02, -37)),
    "FP8": GroupedFormat("e4m3", WIDTH, 128, F32),
}
on_the_best = pytest.mark.parametrize("isa", runnable()[-1:], ids=lambda isa: isa.name)


def cases(*names):
    return spread({name: CASES[name] for name in names or CASES}, ["4 bits, act-order", "static"])


def unharmed(rng, *shape):
    """Activations that int8 holds exactly in any order of columns, since nearly every block has a 127."""
    return np.where(rng.random(shape) < 0.8, rng.choice([-127, 127], shape), rng.integers(-127, 128, shape)) / 32


@cases()
def test_every_count_of_tokens_gives_the_exact_product_and_the_same_bits(isa, format, store, rng):
    stored, weights = random_grouped(format, 75, rng)
    run = product(isa, store.stored(format, stored))
    x = rng.normal(0.3, 1, (200, WIDTH)) if format.input_rounding else unharmed(rng, 200, WIDTH)
    x[3] = 0
    whole = run(x)
    assert_close(whole, rounded_input(format, x) @ weights.T, 2e-5)
    for count in range(1, 15):
        np.testing.assert_array_equal(run(x[count : 2 * count]), whole[count : 2 * count])
    x[5, 100] = np.nan
    assert np.isfinite(run(x[:8])).any(1).tolist() == [row != 5 for row in range(8)]


@cases("4 bits, act-order", "8 bits in 48s", "static")
def test_extreme_codes_do_not_saturate(isa, format, store):
    codes = np.repeat(np.array([[0], [255]], np.uint8), format.scales_offset, 1)
    weight = store.stored(
        format, grouped_rows(format, codes, np.array([0x3C00], np.uint16), 1 if format.zero_points else None)
    )
    x = np.repeat([[1e5], [-1e5]] * 4, WIDTH, 1)
    for count in (2, 8):
        assert_close(product(isa, weight)(x[:count]), rounded_input(format, x[:count]) @ weight.floats().T)


@cases("3 bits in 96s, act-order", "4 bits in padded groups", "FP8")
def test_embedding_reads_rows_in_the_matrix_order(isa, format, store, rng):
    stored, weights = random_grouped(format, 75, rng)
    run = Recorded(isa, lambda ops: ops.embed(store.stored(format, stored), 12), [])
    ids = rng.permutation(75).tolist()
    assert_close(run(chunks=[Chunk(ids, 0, [0, 1], 0)]), weights[ids] * 12, 1e-6)


@on_the_best
def test_rows_longer_than_the_repack_holds_at_once(isa, store, rng):
    format = four_bit(50_048, seed=2)
    stored, weights = random_grouped(format, 3, rng)
    x = unharmed(rng, 2, format.columns)
    assert_close(product(isa, store.stored(format, stored))(x), x @ weights.T, 1e-4)


@on_the_best
def test_each_expert_has_its_own_format_order_and_input_scale(isa, store, rng):
    def experts(seed):
        scales = [w8a8(static=lambda scale=scale: (scale, 0)) for scale in (0.02 + seed / 99, 0.05)]
        formats = [four_bit(seed=seed), *scales, four_bit(), F32, four_bit(seed=seed + 9), CASES["FP8"]]
        return stacked([store.stored(format, random_stored(format, WIDTH, WIDTH, rng)) for format in formats])

    def times(weight, expert, x):
        return weight.floats()[expert] @ rounded_input(weight.parts[expert].format, x[None])[0]

    gate, up, down = map(experts, range(3))
    parts = Feedforward(Linear(gate), Linear(up), Linear(down))
    run = Recorded(isa, lambda ops, x, logits: ops.experts(x, ops.route(logits, Routing(7, 1)), parts), [WIDTH, 7])
    chosen = rng.permutation(21) % 7
    x, logits = unharmed(rng, 21, WIDTH), np.eye(7)[chosen]
    whole = run(x, logits)
    for row, expert in enumerate(chosen):
        hidden = times(gate, expert, x[row]).clip(-80)
        expected = times(down, expert, hidden / (1 + np.exp(-hidden)) * times(up, expert, x[row]))
        assert_close(whole[row], expected, 0.03)  # the hidden values are rounded by block
        np.testing.assert_array_equal(run(x[row, None], logits[row, None])[0], whole[row])


@pytest.mark.parametrize(
    "format",
    [
        *(
            GroupedFormat(f"int{bits}", 2880, group, F16, True)
            for bits in (2, 4, 8)
            for group in (16, 48, 96, 128, 2880)
        ),
        GroupedFormat("int3", 2048, 128, F16, True),
        GroupedFormat("e4m3", 7168, 128, F32),
        w8a8(1408),
        *(format for format in GGUF_FORMATS.values() if format.block > 1),
    ],
    ids=lambda format: format.name,
)
@on_the_best
def test_packed_weights_are_about_their_stored_size(isa, format, store, rng):
    weight = store.stored(format, np.zeros((32, format.block_bytes), np.uint8))
    assert PackedWeights(isa).plan(weight).nbytes <= 1.065 * weight.nbytes
