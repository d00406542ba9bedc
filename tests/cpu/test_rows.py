import numpy as np
import pytest

from skerry.executor import Chunk
from skerry.ops import Norm
from tests.cpu.harness import Recorded, assert_close


def normed(x, gain):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.01) * gain


def test_fused_adds_and_norms_leave_every_intermediate_usable(isa, store, rng):
    gain = rng.normal(1, 0.3, 301)
    norm = Norm(store.floats(gain), 0.01)

    def forward(ops, x, y):
        total = ops.add(x, y, 0.22)
        once, again = ops.norm(total, norm), ops.norm(total, norm)
        return ops.add(ops.add(total, ops.norm(once, norm), 2), again, -3)

    x, y = rng.standard_normal((2, 9, 301))
    x[0] *= 1e5
    total = x + 0.22 * y
    expected = total + 2 * normed(normed(total, gain), gain) - 3 * normed(total, gain)
    assert_close(Recorded(isa, forward, [301, 301])(x, y), expected)


def test_only_the_rows_asked_for_come_out(isa, rng):
    run, x = Recorded(isa, lambda ops, x: ops.outputs(x), [301]), rng.standard_normal((9, 301), np.float32)
    chunks = [Chunk([0] * 4, 0, [0], 2), Chunk([0] * 2, 0, [1], 0), Chunk([0] * 3, 0, [2], 1)]
    np.testing.assert_array_equal(run(x, chunks=chunks), x[[2, 3, 8]])
    assert run(x).shape == (0, 301)


def test_host_work_runs_between_the_kernels_around_it(isa, rng):
    def forward(ops, x):
        return ops.add(x, ops.on_host(ops.add(x, x, 1), lambda rows: rows[::-1] + 1), 10)

    run = Recorded(isa, forward, [301])
    for count in (5, 1, 300):
        x = rng.standard_normal((count, 301))
        assert_close(run(x), x + 10 * (2 * x[::-1] + 1))


@pytest.mark.parametrize(("function", "gates"), [("sigmoid", 301), ("silu", 301), ("sigmoid", 1), ("silu", 7)])
def test_gates_serve_one_channel_or_a_run(isa, function, gates, rng):
    x, g = rng.standard_normal((5, 301)), rng.standard_normal((5, gates)) * 4
    factors = (g if function == "silu" else 1) / (1 + np.exp(-g))
    run = Recorded(isa, lambda ops, x, g: ops.gate(x, g, function), [301, gates])
    assert_close(run(x, g), x * factors.repeat(301 // gates, 1))


@pytest.mark.parametrize("gains", [43, 301])
def test_groups_are_normed_apart(isa, gains, store, rng):
    x, gain = rng.standard_normal((5, 301)), rng.normal(1, 0.3, gains)
    run = Recorded(isa, lambda ops, x: ops.norm(x, Norm(store.floats(gain), 0.01, 43)), [301])
    assert_close(run(x), normed(x.reshape(5, 7, 43), gain.reshape(-1, 43)).reshape(5, 301))


def test_a_split_repeats_over_heads(isa, rng):
    x = rng.standard_normal((5, 301), np.float32)
    run = Recorded(isa, lambda ops, x: ops.split(x, 3, 35, 5)[1], [301])
    np.testing.assert_array_equal(run(x), x.reshape(5, 7, 43)[..., 3:38].reshape(5, -1))
