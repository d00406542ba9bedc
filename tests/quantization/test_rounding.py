import functools
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from skerry.backends.cpu.vector import INSTRUCTION_SETS, object_code, runnable
from skerry.errors import SkerryError
from skerry.formats import BF16, F16, F32, FORMATS, MXFP4, FloatFormat, GridFormat, GroupedFormat, dequantize, row_bytes
from skerry.quantization.encoder import Encoder, UnstorableError
from skerry.quantization.rounding import Metric, expected_errors, round_matrix
from skerry.quantization.rounding.blocks import round_blocks
from skerry.quantization.rounding.factor import Nesting
from skerry.quantization.rounding.ladder import Ladder

COLUMNS = 512
Q4_K = FORMATS["Q4_K"]
INT4 = GroupedFormat("int4", COLUMNS, 128, F16)
INT2_ZEROS = GroupedFormat("int2", COLUMNS, 32, F16, zero_points=True)
FP8 = GroupedFormat("e4m3", COLUMNS, COLUMNS, F32)
GROUPED = [
    INT4,
    INT2_ZEROS,
    FP8,
    GroupedFormat("int3", COLUMNS, 100, BF16, zero_points=True),
    GroupedFormat("int8", COLUMNS, COLUMNS, F16),
]
GRIDS = [FORMATS["IQ2_XXS"], FORMATS["IQ2_S"], FORMATS["IQ3_XXS"]]  # with and without parity, entries of 8 and of 4
BLOCKS = [format for format in FORMATS.values() if not isinstance(format, FloatFormat | GridFormat)]
ONE_OF_EACH = [Q4_K, FORMATS["IQ4_NL"], FORMATS["Q4_1"], GRIDS[0], INT4, INT2_ZEROS, FP8]


def each(formats):
    return pytest.mark.parametrize("format", formats, ids=lambda format: format.name)


def weights(rows=40, columns=COLUMNS):
    return (np.random.default_rng(0).standard_t(8, (rows, columns)) * 0.02).astype("bfloat16").astype(np.float32)


def inputs(tokens, seed, columns=COLUMNS):
    """Like a model's: a few strong directions, and channels of unequal size."""
    model, rng = np.random.default_rng(1), np.random.default_rng(seed)
    directions, sizes = model.standard_normal((24, columns)) * 0.3, model.lognormal(0, 0.5, columns)
    x = (rng.standard_normal((tokens, 24)) @ directions + rng.standard_normal((tokens, columns))) * sizes
    return x.astype(np.float32)


def moment_of(x):
    return x.T @ x / max(len(x), 1)


@functools.cache
def moment(seed, columns=COLUMNS):
    return moment_of(inputs(4000, seed, columns))


@functools.cache
def metric():
    return Metric(moment(2))


def decoded(format, stored):
    if isinstance(format, GroupedFormat):
        return dequantize(format, stored)
    return gguf.dequantize(stored, gguf.GGMLQuantizationType[format.name])


def cost(difference, moment):
    difference = difference.astype(np.float64)
    return float((difference @ moment * difference).sum())


def rounded(x, format, metric):
    stored = round_matrix(x, format, metric)
    assert (stored.dtype, stored.shape) == (np.uint8, (len(x), row_bytes(format, x.shape[1])))
    return decoded(format, stored)


def plainly_rounded(x, format):
    if isinstance(format, GroupedFormat):
        return rounded(x, format, None)
    return decoded(format, Encoder(BF16, format)(x.astype("bfloat16").view(np.uint8)))


def rounded_to_nearest(x, format):
    """The textbook rule: each group's range sets its scale."""
    groups, top = np.split(x, range(format.group, format.columns, format.group), 1), 2**format.bits - 1
    for i, group in enumerate(groups):
        low, high = group.min(1, keepdims=True), group.max(1, keepdims=True)
        if format.element == "e4m3":
            step = np.maximum(high, -low) / 448
            groups[i] = (group / step).astype("float8_e4m3fn").astype(np.float32) * step
            continue
        step = (high - low) / top if format.zero_points else np.maximum(high, -low) / (top / 2)
        zero = np.rint(-low / step) if format.zero_points else (top + 1) / 2
        groups[i] = (np.clip(np.rint(group / step) + zero, 0, top) - zero) * step
    return np.concatenate(groups, 1)


@each([*BLOCKS, *GRIDS, *GROUPED])
def test_feedback_cuts_the_error_on_other_inputs_as_foretold(format):
    x = weights()
    error = cost(rounded(x, format, metric()) - x, moment(3))
    assert error < 0.42 * cost(plainly_rounded(x, format) - x, moment(3))
    assert 0.95 < expected_errors(x, [format], metric())[0] / error < 1.5


@each([Q4_K, FORMATS["Q6_K"], FORMATS["IQ4_XS"], GRIDS[0]])
def test_a_diagonal_does_as_well_as_the_weighted_encoder(format):
    x, importance = weights(), moment(2).diagonal()
    theirs = decoded(format, Encoder(BF16, format)(x.astype("bfloat16").view(np.uint8), importance))
    ours = rounded(x, format, Metric(importance))
    assert cost(ours - x, np.diag(importance)) < 1.005 * cost(theirs - x, np.diag(importance))


@each(GROUPED)
def test_uncalibrated_groups_beat_rounding_to_nearest(format):
    x = weights()
    assert np.linalg.norm(rounded(x, format, None) - x) < np.linalg.norm(rounded_to_nearest(x, format) - x)


def test_every_8_bit_float_gets_its_own_code():
    codes = np.resize(np.array([code for code in range(256) if code not in (0x7F, 0x80, 0xFF)], np.uint8), (1, COLUMNS))
    stored = round_matrix(codes.view("float8_e4m3fn").astype(np.float32) / 64, FP8, None)
    np.testing.assert_array_equal(stored[:, :COLUMNS], codes)


@pytest.mark.parametrize("calibrated", [False, True])
def test_weights_trained_for_the_format_are_kept_exactly(calibrated):
    rng = np.random.default_rng(0)
    levels = np.concatenate([rng.integers(-8, 8, (8, COLUMNS)), rng.integers(-7, 8, (8, COLUMNS))])
    levels[:8, ::128], levels[8:, ::128] = -8, 7
    x = (levels * rng.uniform(0.001, 0.01, (16, 4)).astype(np.float16).repeat(128, 1)).astype(np.float32)
    np.testing.assert_array_equal(rounded(x, INT4, metric() if calibrated else None), x)


def test_a_zero_point_is_never_0_which_gptq_cannot_store():
    x = abs(weights())
    stored = round_matrix(x, INT2_ZEROS, metric())
    assert stored[:, INT2_ZEROS.zeros_offset :].min() == 1
    assert np.linalg.norm(dequantize(INT2_ZEROS, stored) - x) < 0.6 * np.linalg.norm(x)


@pytest.mark.parametrize(("columns", "group"), [(1, 1), (5, 1), (77, 77), (77, 128), (300, 32), (523, 523), (640, 128)])
def test_groups_of_any_shape(columns, group):
    format, x, second = GroupedFormat("int4", columns, group, F16), weights(19, columns), moment(2, columns)
    allowed = cost(rounded_to_nearest(x, format) - x, second)
    assert cost(rounded(x, format, Metric(second)) - x, second) < 0.8 * allowed
    assert cost(rounded(x, format, None) - x, second) < allowed


@each([Q4_K, INT4])
def test_any_count_of_rows(format):
    x, diagonal = weights(400), Metric(moment(2).diagonal())
    whole = round_matrix(x, format, diagonal)
    for rows in (slice(0), slice(1), slice(3, 20), slice(360, 400)):
        np.testing.assert_array_equal(round_matrix(x[rows], format, diagonal), whole[rows])
    together, alone = rounded(x, format, metric())[360:], rounded(x[360:], format, metric())
    assert cost(together - x[360:], moment(2)) == pytest.approx(cost(alone - x[360:], moment(2)), rel=0.03)
    assert expected_errors(x[:0], [format], metric()) == [0]


def hard_moment(kind):
    x = inputs(kind if isinstance(kind, int) else 2000, 4)
    if kind == "dead columns":
        x[:, :300] = x[:, ::7] = 0
    elif kind == "one huge channel":
        x[:, 77] *= 1e5
    elif kind == "equal columns":
        x[:, 1::2] = x[:, ::2]
    elif kind in ("tiny", "vast"):
        x *= {"tiny": 1e-15, "vast": 1e15}[kind]
    return moment_of(x)


@each(ONE_OF_EACH)
@pytest.mark.parametrize("kind", [1, 10, "dead columns", "one huge channel", "equal columns", "tiny", "vast"])
def test_hard_moments_are_no_worse_than_plain_rounding(format, kind):
    x, second = weights(16), hard_moment(kind)
    values, plain = rounded(x, format, Metric(second)), plainly_rounded(x, format)
    assert cost(values - x, second) < cost(plain - x, second)
    assert np.linalg.norm(values - x) < 2.5 * np.linalg.norm(plain - x)  # inputs that calibration missed still work


@each([Q4_K, GRIDS[0], INT4])
def test_moments_that_say_nothing_count_all_columns_alike(format):
    x, spoilt = weights(16), moment(2).copy()
    spoilt[3, 5] = np.inf
    alike = round_matrix(x, format, Metric(np.ones(COLUMNS)))
    for second in (hard_moment(0), np.zeros(COLUMNS), np.full(COLUMNS, np.nan), spoilt):
        np.testing.assert_array_equal(round_matrix(x, format, Metric(second)), alike)
    assert np.linalg.norm(decoded(format, alike) - x) < np.linalg.norm(plainly_rounded(x, format) - x)


@each([Q4_K, INT4])
def test_only_the_diagonal_of_an_indefinite_moment_is_believed(format):
    x, second = weights(16), moment(2).copy()
    second[3, 400] = second[400, 3] = 1e3
    np.testing.assert_array_equal(*(round_matrix(x, format, Metric(given)) for given in (second, second.diagonal())))


@each(ONE_OF_EACH)
def test_unusual_blocks(format):
    nothing = np.array([np.zeros(COLUMNS), np.full(COLUMNS, 1e-20), weights(1)[0] * 1e-20, np.full(COLUMNS, -1e-39)])
    np.testing.assert_array_equal(rounded(nothing, format, metric()), 0)
    row, spike = weights(1)[0], np.eye(1, COLUMNS, 9)[0] * 3
    half_empty = row * (np.arange(COLUMNS) // 256)
    for x in np.array([half_empty, abs(row), -abs(row), row * 2**18, row / 64, row + spike], np.float32)[:, None]:
        assert cost(rounded(x, format, metric()) - x, moment(2)) < cost(plainly_rounded(x, format) - x, moment(2))


@each([Q4_K, GRIDS[0], INT4, FP8, F16])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "NaN"), (1e30, "stores none above")])
def test_values_that_cannot_be_stored_are_refused(format, value, message):
    x = weights()
    x[-1, -1] = value
    with pytest.raises(UnstorableError, match=message):
        round_matrix(x, format, metric())
    with pytest.raises(UnstorableError, match=message):
        expected_errors(x, [format], metric())


def test_shapes_that_do_not_fit_are_refused():
    for format, given in ((Q4_K, None), (INT4, None), (FORMATS["Q8_0"], metric())):
        with pytest.raises(ValueError, match="rows of 96"):
            round_matrix(weights(2, 96), format, given)
    with pytest.raises(ValueError, match="square"):
        Metric(np.ones((3, 4)))
    with pytest.raises(SkerryError, match="MXFP4 can be read but not written"):
        round_matrix(weights(), MXFP4, metric())


def test_the_estimate_follows_rows_of_unequal_size():
    x = weights(200) * np.random.default_rng(5).lognormal(0, 1.5, (200, 1)).astype(np.float32)
    errors = [cost(rounded(x, format, metric()) - x, moment(3)) for format in (Q4_K, BF16)]
    np.testing.assert_allclose(expected_errors(x, [Q4_K, BF16, F32], metric()), [*errors, 0], rtol=0.45)


@pytest.mark.parametrize("nesting", [Nesting(1, 1), Nesting(256, 16), Nesting(256, 32, 32)])
def test_the_pivots_are_choleskys(nesting):
    factor, damped = metric().factor(nesting), moment(2).astype(np.float64) / metric().unit
    np.fill_diagonal(damped, metric().importance)
    backwards = factor.order[::-1]
    root = np.linalg.cholesky(damped[np.ix_(backwards, backwards)])
    np.testing.assert_allclose(factor.pivots[::-1], root.diagonal() ** 2, rtol=1e-4)


def test_threads_share_a_metric_and_give_the_same_bytes():
    x, shared, formats = weights(), Metric(moment(2)), [Q4_K, INT4] * 3
    with ThreadPoolExecutor(3) as pool:
        for format, stored in zip(formats, pool.map(lambda f: round_matrix(x, f, shared), formats), strict=True):
            np.testing.assert_array_equal(stored, round_matrix(x, format, metric()))
    np.testing.assert_array_equal(x, weights())


@pytest.mark.parametrize("isa", runnable()[:-1], ids=lambda isa: isa.name)
@each([FORMATS["Q4_1"], FP8])
def test_other_instruction_sets_do_as_well(format, isa, monkeypatch):
    x = weights(37)
    expected = cost(rounded(x, format, metric()) - x, moment(2))
    monkeypatch.setenv("SKERRY_ISA", isa.name)
    assert cost(rounded(x, format, metric()) - x, moment(2)) == pytest.approx(expected, rel=0.03)


def test_it_compiles_for_arm():
    assert object_code(INSTRUCTION_SETS["neon"], round_blocks, Ladder.of(FORMATS["IQ4_XS"]), 256, 32)
