import ctypes

import gguf
import numpy as np
import pytest

from skerry.backends.cpu.vector import INSTRUCTION_SETS, object_code, runnable
from skerry.formats import BF16, F16, F32, FORMATS, BlockFormat, row_bytes
from skerry.quantization.encoder import Encoder, UnstorableError
from skerry.quantization.encoder.kernel import encode
from skerry.quantization.rounding import Metric, round_matrix

BLOCK_FORMATS = [format for format in FORMATS.values() if isinstance(format, BlockFormat)]
each_block_format = pytest.mark.parametrize("format", BLOCK_FORMATS, ids=lambda format: format.name)
each_integer_format = pytest.mark.parametrize(
    "format", [format for format in FORMATS.values() if format.block > 1], ids=lambda format: format.name
)

# Root mean square error on `weights`, as a share of theirs: what llama-quantize reaches, rounded up.
CEILINGS = {
    "Q8_0": 0.0062, "Q4_0": 0.099, "Q4_1": 0.086, "Q5_0": 0.049, "Q5_1": 0.042, "Q2_K": 0.32, "Q3_K": 0.167,
    "Q4_K": 0.079, "Q5_K": 0.040, "Q6_K": 0.020, "IQ4_NL": 0.084, "IQ4_XS": 0.085,
    "IQ2_XXS": 0.365, "IQ2_XS": 0.312, "IQ2_S": 0.289, "IQ3_XXS": 0.228, "IQ3_S": 0.179,
}  # fmt: skip
IMPORTANCE = np.random.default_rng(1).lognormal(0, 1.5, 768).astype(np.float32)


def weights(rows=201):
    return (np.random.default_rng(0).standard_t(8, (rows, 768)) * 0.02).astype("bfloat16").astype(np.float32)


def encoded(format, x, isa=None, importance=None):
    return Encoder(BF16, format, isa)(x.astype("bfloat16").view(np.uint8), importance)


def weighted(format, x):
    """As with an importance matrix."""
    return round_matrix(x, format, Metric(IMPORTANCE))


def decoded(format, stored):
    return gguf.dequantize(stored, gguf.GGMLQuantizationType[format.name])


def error(format, stored, x, importance=1):
    return np.linalg.norm((decoded(format, stored) - x) * importance**0.5) / np.linalg.norm(x * importance**0.5)


@each_integer_format
def test_the_error_is_within_the_formats_reach(format):
    assert error(format, encoded(format, weights()), weights()) < CEILINGS[format.name]


@pytest.mark.parametrize("isa", runnable()[:-1], ids=lambda isa: isa.name)
@pytest.mark.parametrize("name", ["Q2_K", "IQ4_NL"])
def test_other_instruction_sets_do_as_well(name, isa):
    assert error(FORMATS[name], encoded(FORMATS[name], weights(), isa), weights()) < CEILINGS[name]


def test_it_compiles_for_arm():
    assert object_code(INSTRUCTION_SETS["neon"], encode, F16, FORMATS["IQ4_XS"])


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_the_search_beats_plain_rounding(name):
    format, x = FORMATS[name], weights()
    plain = gguf.quantize(x, gguf.GGMLQuantizationType[name])
    assert error(format, encoded(format, x), x) < 0.98 * error(format, plain, x)


def by_ggml(llama_cpp, format, x, importance=None):
    theirs = np.empty((len(x), row_bytes(format, x.shape[1])), np.uint8)
    quantize = ctypes.CDLL(str(min((llama_cpp / "bin").glob("libggml-base.*")))).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    address = None if importance is None else importance.ctypes.data
    quantize(gguf.GGMLQuantizationType[format.name], x.ctypes.data, theirs.ctypes.data, 0, *x.shape, address)
    return theirs


@each_block_format
@pytest.mark.parametrize("scale", [1, 2**-6, 2**10])
def test_the_error_is_no_more_than_ggmls(format, scale, llama_cpp):
    x = weights() * scale
    assert error(format, encoded(format, x), x) <= error(format, by_ggml(llama_cpp, format, x), x)


@each_block_format
def test_the_weighted_error_is_no_more_than_ggmls(format, llama_cpp):
    x = weights(67)
    ours, theirs = weighted(format, x), by_ggml(llama_cpp, format, x, IMPORTANCE)
    assert error(format, ours, x, IMPORTANCE) <= error(format, theirs, x, IMPORTANCE)


@each_integer_format
def test_an_importance_lowers_the_error_that_it_weighs(format):
    x = weights(23)
    plain, told = (error(format, encoded(format, x, importance=given), x, IMPORTANCE) for given in (None, IMPORTANCE))
    assert told < 0.95 * plain


@each_integer_format
def test_columns_of_no_importance_are_still_rounded_with_sense(format):
    x, partly = weights(23), (np.arange(768) < 288).astype(np.float32) * 1e30
    assert error(format, encoded(format, x, importance=partly), x) < 1.05 * CEILINGS[format.name]
    np.testing.assert_array_equal(encoded(format, x, importance=0 * partly), encoded(format, x))


@pytest.mark.parametrize("importance", [IMPORTANCE[:512], -IMPORTANCE, IMPORTANCE * np.nan])
def test_an_importance_that_cannot_be_is_refused(importance):
    with pytest.raises(ValueError, match="importance"):
        encoded(FORMATS["Q4_0"], weights(1), importance=importance)


@each_integer_format
def test_a_row_does_not_depend_on_its_neighbours(format):
    x = weights(23)
    np.testing.assert_array_equal(np.concatenate([encoded(format, row[None]) for row in x]), encoded(format, x))


@each_block_format
def test_unusual_blocks_keep_their_values(format):
    spike, half_empty = np.zeros(768), weights(1)[0] * (np.arange(768) // 32 % 2)
    spike[::256] = 3
    nothing = np.array([np.zeros(768), np.full(768, 1e-20), weights(1)[0] * 1e-20, np.full(768, -1e-39)])
    np.testing.assert_array_equal(decoded(format, encoded(format, nothing)), 0)
    for x in (np.full(768, 0.5), np.full(768, -0.5), np.full(768, -61440.0), spike, -spike):
        assert error(format, encoded(format, x[None]), x) < (0.05 if format.codebook else 0.005)  # which has no zero
    for x in (half_empty, abs(weights(1)[0]), -abs(weights(1)[0]), weights(1)[0] * 2**18):
        assert error(format, encoded(format, x[None]), x) < 1.25 * CEILINGS[format.name]


@each_integer_format
def test_huge_values_are_stored_or_refused(format):
    refused = 0
    for peak in 2.0 ** np.arange(14, 128):
        x = (weights(2) / abs(weights(2)).max() * peak).astype("bfloat16").astype(np.float64)
        try:
            assert error(format, encoded(format, x), x) < 1.5 * CEILINGS[format.name]
        except UnstorableError as refusal:
            assert f"{format.name} stores none above" in str(refusal)
            refused += 1
    assert 95 < refused < 113


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_refused(format, value):
    x = weights(3)
    x[-1, -1] = value
    with pytest.raises(UnstorableError, match="NaN or infinite"):
        encoded(format, x)


@pytest.mark.parametrize("source", [F32, F16, BF16], ids=lambda format: format.name)
@pytest.mark.parametrize("target", [F32, F16, BF16], ids=lambda format: format.name)
def test_floats_convert_as_numpy_does(source, target):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((7, 333)) * 10.0 ** rng.uniform(-9, 4, (7, 333))).astype(source.dtype)
    x[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8
    expected = x.astype(np.float32).astype(target.dtype).view(np.uint8)
    np.testing.assert_array_equal(Encoder(source, target)(x.view(np.uint8)), expected)


def test_float16_refuses_what_it_would_overflow():
    with pytest.raises(UnstorableError, match=r"9\.99e\+05, and F16 stores none above 6\.55e\+04"):
        encoded(F16, np.array([[1, -1e6, 2]]))


def test_a_quantized_source_is_copied_or_converted_and_checked():
    source = FORMATS["Q8_0"]
    stored = gguf.quantize(weights(5), gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(Encoder(source, source)(stored), stored)
    np.testing.assert_array_equal(Encoder(source, F32)(stored).view(np.float32), decoded(source, stored))
    stored[3, 34:36] = np.array([np.nan], np.float16).view(np.uint8)
    with pytest.raises(UnstorableError, match="NaN"):
        Encoder(source, source)(stored)
