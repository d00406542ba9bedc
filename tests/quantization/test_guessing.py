"""The uncalibrated rounding's guess at which columns matter."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from skerry.formats import F32, dequantize, format_named
from skerry.quantization.rounding import guessing
from skerry.quantization.rounding.matrix import round_matrix
from skerry.quantization.rounding.plain import encoded
from skerry.weights import Weight
from skerry.weights.parts import Derived

EXPERTS, ROWS, COLUMNS = 3, 96, 256


def experts():
    """Weights, and the size of each column's input. Each expert has small weights where its own inputs are large."""
    rng = np.random.default_rng(0)
    inputs = np.where(rng.random((EXPERTS, 1, COLUMNS)) < 0.02, 16, 1)
    return (rng.normal(0, 0.02, (EXPERTS, ROWS, COLUMNS)) / inputs**0.5).astype(np.float32), inputs


def rounded(values, name):
    rows = values.reshape(-1, COLUMNS)
    part = Derived("w", Path("w"), F32, values.shape, lambda first, stop: rows[first:stop])
    return encoded(Weight("w", "w", "expert", 0, values.shape, (part,)), format_named(name))


@pytest.mark.parametrize("name", ["Q4_K", "Q4_1"])
def test_the_output_error_falls_where_small_weights_meet_large_inputs(name):
    values, inputs = experts()
    weight = rounded(values, name)
    blind = dequantize(weight.format, round_matrix(values.reshape(-1, COLUMNS), weight.format, None))
    errors = [(((each.reshape(values.shape) - values) * inputs) ** 2).sum((1, 2)) for each in (weight.floats(), blind)]
    assert (errors[0] < 0.7 * errors[1]).all()


@pytest.mark.parametrize("name", ["Q4_K", "W4A16_G64"])
def test_a_rows_bytes_depend_on_its_own_matrix_and_not_on_how_it_is_read(name):
    values, _ = experts()
    alone = np.concatenate([rounded(matrix, name).parts[0].rows(0, ROWS) for matrix in values])
    (fused,) = rounded(values, name).parts
    for first, stop in [(200, 288), (0, 7), (90, 200), (7, 96), (96, 192), (0, 288)]:
        np.testing.assert_array_equal(fused.rows(first, stop), alone[first:stop])


def test_each_guess_is_made_once_and_dropped_in_whatever_order_threads_read(monkeypatch):
    made, importance = [], guessing._importance

    def noting(*arguments):
        made.append(weakref.ref(guess := importance(*arguments)))
        return guess

    monkeypatch.setattr(guessing, "_importance", noting)
    (part,) = rounded(experts()[0], "Q4_K").parts
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda first: part.rows(first, first + 9), reversed(range(0, EXPERTS * ROWS, 9))))
    assert [guess() for guess in made] == [None] * EXPERTS


@pytest.mark.parametrize("dead", [0, 4, 200])
def test_plain_or_dead_columns_lose_almost_nothing(dead):
    values = np.random.default_rng(1).normal(0, 0.02, (ROWS, COLUMNS)).astype(np.float32)
    values[:, np.random.default_rng(2).permutation(COLUMNS)[:dead]] = 0
    weight = rounded(values, "Q4_K")
    blind = dequantize(weight.format, round_matrix(values, weight.format, None))
    assert np.linalg.norm(weight.floats() - values) < 1.04 * np.linalg.norm(blind - values)
