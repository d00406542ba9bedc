import gguf
import numpy as np
import pytest

from skerry.backends.cpu.vector import runnable
from skerry.executor import Chunk
from skerry.formats import FORMATS, GGUF_FORMATS, BlockFormat, Blocks, FloatFormat, GridFormat, pack
from skerry.ops import Feedforward, Linear, Routing
from tests.blocks import random_stored
from tests.cpu.harness import Recorded, assert_close


def spread(formats, everywhere):
    """Each format on this processor's best instruction set, and the names in `everywhere` on all. Compiling is slow."""
    cases = [
        pytest.param(isa, format, id=f"{isa.name}-{name}")
        for isa in runnable()
        for name, format in formats.items()
        if isa is runnable()[-1] or name in everywhere
    ]
    return pytest.mark.parametrize(("isa", "format"), cases)


every_format = spread(
    GGUF_FORMATS, [*(name for name in FORMATS if not isinstance(FORMATS[name], GridFormat)), "IQ2_XS"]
)


def decoded(format, stored):
    return gguf.dequantize(stored, gguf.GGMLQuantizationType[format.name]).astype(float)


def rounded(format, x):
    """Activations as the format takes them."""
    if isinstance(format, FloatFormat):
        return x.astype(float)
    blocks = x.astype(np.float32).reshape(len(x), -1, format.block)
    largest = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
    return (np.rint(blocks * (np.float32(127) / largest)) * (largest.astype(float) / 127)).reshape(x.shape)


def columns_for(format):
    """More than one span, and not a whole number of them or of tiles where the format allows."""
    return {1: 301, 32: 576, 256: 768}[format.block]


def product(isa, weight, **options):
    return Recorded(isa, lambda ops, x: ops.linear(x, Linear(weight, **options))[0], [weight.shape[-1]])


@every_format
def test_every_count_of_tokens_gives_the_exact_product_and_the_same_bits(isa, format, store, rng):
    stored = random_stored(format, 75, columns_for(format), rng)
    run = product(isa, store.stored(format, stored))
    x = rng.standard_normal((200, columns_for(format))).astype(np.float32)
    x[1] *= 1e5
    x[2, 7] = 3e4  # one huge channel
    x[3], x[4] = 0, 1e-20
    whole = run(x)
    assert_close(whole, rounded(format, x) @ decoded(format, stored).T)
    for count in range(1, 15):
        np.testing.assert_array_equal(run(x[count : 2 * count]), whole[count : 2 * count])


def extreme_rows(format):
    columns = columns_for(format)
    blocks = columns // format.block

    def row(code, scale):
        def field(field, top):
            return field and np.full((blocks, field.count), top * ((1 << field.bits) - 1), np.uint8)

        half = np.full((blocks, 1), 60000, np.float16)
        fields = Blocks(field(format.codes, code), half, half / 7, field(format.scales, scale), field(format.mins, 1))
        return pack(format, fields).ravel()

    return np.stack([row(code, scale) for code in (0, 1) for scale in (0, 1)])


@pytest.mark.parametrize("format", [f for f in FORMATS.values() if isinstance(f, BlockFormat)], ids=lambda f: f.name)
def test_extreme_codes_do_not_saturate(isa, format, store):
    stored = extreme_rows(format)
    run = product(isa, store.stored(format, stored))
    x = np.repeat([[1e5], [-1e5]] * 4, columns_for(format), 1)
    for count in (2, 8):
        np.testing.assert_allclose(run(x[:count]), x[:count] @ decoded(format, stored).T, rtol=1e-5)


def test_sums_on_either_side_of_16_bits_are_exact(isa, store, rng):
    format = FORMATS["Q6_K"]
    stored, most = extreme_rows(format), 32767 // max(map(abs, format.levels))
    x = np.zeros((60, columns_for(format) // format.sub_block, format.sub_block))
    for token, row in enumerate(x):  # every sub-block's codes add up to the most that fits, or a few tokens' to more
        whole, rest = divmod(most + (token in (7, 8, 30, 59)), 127)
        row[:, :whole], row[:, whole] = 127, rest
        row *= rng.choice([-1, 1], (len(row), 1), p=[0.2, 0.8]) * (-1) ** token
    run, x = product(isa, store.stored(format, stored)), x.reshape(len(x), -1)
    assert_close(run(x), x @ decoded(format, stored).T)
    np.testing.assert_array_equal(run(x), np.concatenate([run(row[None]) for row in x]))


@spread({name: format for name, format in GGUF_FORMATS.items() if isinstance(format, GridFormat)}, ["IQ2_XS"])
def test_a_whole_grid_against_the_largest_activations(isa, format, store, rng):
    stored = random_stored(format, 600, 256, rng)
    weights = decoded(format, stored)
    x = np.sign(weights[np.argsort(-np.abs(weights).sum(1))[:8]])
    assert_close(product(isa, store.stored(format, stored))(x), x @ weights.T)


@pytest.mark.parametrize(("rows", "columns"), [(49155, 32), (33, 896), (33, 1408), (33, 1856), (33, 2688)])
def test_awkward_shapes_of_published_models(isa, rows, columns, store, rng):
    format = FORMATS["Q5_0"]
    stored, x = random_stored(format, rows, columns, rng), rng.standard_normal((9, columns))
    run = product(isa, store.stored(format, stored))
    for count in (1, 9):
        assert_close(run(x[:count]), rounded(format, x[:count]) @ decoded(format, stored).T)


@pytest.mark.parametrize("name", ["F16", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_token_and_no_other(isa, name, poison, store, rng):
    format = FORMATS[name]
    run = product(isa, store.stored(format, random_stored(format, 40, columns_for(format), rng)))
    x = rng.standard_normal((8, columns_for(format)))
    x[5, 100] = poison
    assert np.isfinite(run(x)).any(1).tolist() == [row != 5 for row in range(8)]


@every_format
def test_embedding_reads_rows_of_the_packed_table(isa, format, store, rng):
    stored = random_stored(format, 75, columns_for(format), rng)
    run = Recorded(isa, lambda ops: ops.embed(store.stored(format, stored), 12), [])
    ids = rng.permutation(75).tolist()
    assert_close(run(chunks=[Chunk(ids, 0, [0, 1], 0)]), decoded(format, stored)[ids] * 12, 1e-6)


@pytest.mark.parametrize("wanted", range(3))
def test_fused_parts_each_keep_their_format_bias_and_scale(isa, wanted, store, rng):
    formats, rows = [FORMATS[name] for name in ("Q4_K", "Q6_K", "BF16")], (70, 33, 5)
    stored = [random_stored(format, count, 768, rng) for format, count in zip(formats, rows, strict=True)]
    biases = [rng.standard_normal(count) for count in rows]
    linears = [Linear(store.stored(formats[i], stored[i]), store.floats(biases[i]), i + 0.5) for i in range(3)]
    x = rng.standard_normal((9, 768))
    expected = rounded(formats[wanted], x) @ decoded(formats[wanted], stored[wanted]).T + biases[wanted]
    assert_close(Recorded(isa, lambda ops, x: ops.linear(x, *linears)[wanted], [768])(x), expected * (wanted + 0.5))


def routed(isa, store, rng, experts, active):
    shapes = [(experts, 45, 301), (experts, 45, 301), (experts, 301, 45)]
    weights = [rng.standard_normal(shape) / 9 for shape in shapes]
    biases = [rng.standard_normal(shape[:2]) for shape in shapes]
    parts = Feedforward(*(Linear(store.floats(w), store.floats(b)) for w, b in zip(weights, biases, strict=True)))

    def forward(ops, x, logits):
        return ops.experts(x, ops.route(logits, Routing(experts, active)), parts)

    def expected(x, logits):
        chosen = np.argsort(-logits, kind="stable")[:active]
        shares = np.exp(logits[chosen] - logits.max())
        gate, up = (weights[i][chosen] @ x + biases[i][chosen] for i in (0, 1))
        outputs = np.einsum("eoi,ei->eo", weights[2][chosen], gate / (1 + np.exp(-gate)) * up) + biases[2][chosen]
        return shares / shares.sum() @ outputs

    return Recorded(isa, forward, [301, experts]), expected


@pytest.mark.parametrize(("experts", "active"), [(7, 3), (60, 1)])
def test_routed_experts_give_the_weighted_sum_whatever_the_batch(isa, experts, active, store, rng):
    run, expected = routed(isa, store, rng, experts, active)
    x, logits = rng.standard_normal((400, 301)), rng.standard_normal((400, experts))
    logits[:, 2] += 9  # more tokens than one group holds
    logits[:, 4] -= 99  # and none
    logits[0] = -1.5  # all tied
    whole = run(x, logits)
    assert_close(whole, np.array([expected(*pair) for pair in zip(x, logits, strict=True)]))
    for rows in (slice(0, 1), slice(17, 20), slice(100, 129)):
        np.testing.assert_array_equal(run(x[rows], logits[rows]), whole[rows])


def test_a_router_that_gives_nan_stays_within_the_experts(isa, store, rng):
    run, _ = routed(isa, store, rng, 7, 3)
    logits = np.zeros((3, 7), np.float32)
    logits[0], logits[1] = np.nan, np.uint32(0xFFFFFFFF).view(np.float32)
    assert np.isnan(run(rng.standard_normal((3, 301)), logits)).all(1).tolist() == [True, True, False]
