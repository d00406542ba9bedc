"""What is particular to IQ2 and IQ3. test_encoder.py has what they share with the other formats."""

import gguf
import numpy as np
import pytest

from skerry.backends.cpu.vector import best_instruction_set, compile_kernel, f32, runnable
from skerry.formats import FORMATS
from skerry.quantization.encoder.runs import RUN, nearest_run, run_levels
from tests.quantization.test_encoder import CEILINGS, IMPORTANCE, decoded, encoded, error, weighted, weights

# The weighted error that ggml_quantize_chunk reaches on `weights`. It takes seconds to set its IQ2 tables up.
GGML_WEIGHTED = {"IQ2_XXS": 0.2804, "IQ2_XS": 0.2412, "IQ2_S": 0.2208, "IQ3_XXS": 0.1378, "IQ3_S": 0.1159}
each_grid = pytest.mark.parametrize("format", [FORMATS[name] for name in GGML_WEIGHTED], ids=GGML_WEIGHTED)


@each_grid
def test_the_weighted_error_is_well_below_ggmls(format):
    stored = weighted(format, weights())
    assert error(format, stored, weights(), IMPORTANCE) < 0.92 * GGML_WEIGHTED[format.name]


def _round_runs(k, format):
    values, importance, count = k.pointer(f32[k.isa.lanes]), k.pointer(f32[k.isa.lanes]), k.integer()
    with k.loop(0, count, RUN) as first:
        x, weight = ([array[first + i] for i in range(RUN)] for array in (values, importance))
        for i, level in enumerate(run_levels(format, nearest_run(format, x, weight, k.constant(x[0].type, 1)))):
            values[first + i] = level


def least_errors(format, x, importance):
    """By trying every entry of the gguf package's grid, and every sign that parity may force to be wrong."""
    tables = getattr(gguf.quants, format.name)
    tables.init_grid()
    grid = tables.grid.reshape(tables.grid_shape)
    odd = (x < 0).sum(1, keepdims=True) % 2 * format.omits_signs
    tries = abs(x) * (1 - 2 * odd * np.eye(RUN)[:, None])
    misses = tries.reshape(RUN, len(x), -1, 1, grid.shape[1]) - grid
    return (importance.reshape(len(x), -1, 1, grid.shape[1]) * misses**2).sum(-1).min(-1).sum(-1).min(0)


@pytest.mark.parametrize(("name", "slack"), [("IQ2_S", 1.001), ("IQ3_XXS", 1.02)])
def test_the_nearest_entry_is_found_and_parity_costs_little_more_than_it_must(name, slack):
    format, isa, rng = FORMATS[name], best_instruction_set(), np.random.default_rng(0)
    drawn = rng.normal(0, 26, (4, RUN, 16)), rng.lognormal(0, 1, (4, RUN, 16))
    x, importance = (array.astype(np.float32).transpose(0, 2, 1).reshape(-1, RUN) for array in drawn)
    # The same 64 runs on every processor, one in each lane.
    levels, weighing = (array.reshape(-1, isa.lanes, RUN).transpose(0, 2, 1).copy() for array in (x, importance))
    compile_kernel(isa, _round_runs, format)(levels, weighing, len(levels) * RUN)
    levels = levels.transpose(0, 2, 1).reshape(-1, RUN)
    ours, least = (importance * (x - levels) ** 2).sum(1), least_errors(format, x, importance)
    assert (ours >= 0.9999 * least).all()
    assert ours.sum() < slack * least.sum()


@pytest.mark.parametrize("isa", runnable()[-2:-1], ids=lambda isa: isa.name)
def test_another_instruction_set_does_as_well(isa):
    format = FORMATS["IQ2_XXS"]
    assert error(format, encoded(format, weights(), isa), weights()) < CEILINGS[format.name]


@each_grid
def test_unusual_blocks_keep_their_values(format):
    row = weights(1)[0]
    nothing = np.array([np.zeros(768), np.full(768, 1e-20), row * 1e-20, np.full(768, -1e-39)])
    np.testing.assert_array_equal(decoded(format, encoded(format, nothing)), 0)
    for x in (np.full(768, -0.5), row * (np.arange(768) // 32 % 2), abs(row), -abs(row), row * 2**18, row * 2**-7):
        assert error(format, encoded(format, x[None]), x) < 1.1 * CEILINGS[format.name]
