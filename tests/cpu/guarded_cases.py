"""Tests that are worth running only between guard pages. test_guard_pages.py runs them."""

from contextlib import closing

import numpy as np
import pytest

from skerry.backends.cpu.executor import CpuExecutor
from skerry.backends.cpu.pool import least_pool_bytes
from skerry.backends.cpu.vector import compile_kernel
from skerry.engine.logprobs import logprobs
from skerry.engine.sampler_kernel import WIDTH, Settings, choose_token
from skerry.executor import Chunk, Limits
from skerry.formats import BF16, F16, FORMATS, GroupedFormat, dequantize
from skerry.layers.decoder import find
from skerry.layers.feedforward import RoutedExperts
from skerry.quantization.encoder import Encoder
from skerry.quantization.rounding import Metric, round_matrix
from tests.models.conftest import tiny
from tests.models.running import TOKENS, assert_same_logits, load
from tests.models.variants import VARIANTS

__all__ = ["tiny"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_whole_model_at_its_limits(isa, tiny, variant):
    """A full step, a wrong draft, a right one, and the context's last token. Experts go through a pool."""
    decoder, limits = load(tiny(variant).folder).decoder, Limits(67, 72, 2, 1)
    routed = find(decoder, RoutedExperts)
    pool_bytes = 4 * least_pool_bytes(routed) if routed else None
    with closing(CpuExecutor(decoder, limits, threads=2, isa=isa, pool_bytes=pool_bytes)) as executor:
        logits = [executor.run([Chunk(TOKENS[:67], 0, [1, 0], 67)]).copy()]
        logits.append(executor.run([Chunk([TOKENS[67], 0, 0], 67, [1, 0], 3, drafted=2)])[:1].copy())
        executor.keep_drafts([0])
        logits.append(executor.run([Chunk(TOKENS[68:71], 68, [1, 0], 3, drafted=2)]).copy())
        executor.keep_drafts([2])
        logits.append(executor.run([Chunk(TOKENS[71:72], 71, [1, 0], 1)]).copy())
    assert_same_logits(np.concatenate(logits), tiny(variant).logits[:72])


@pytest.mark.parametrize("vocabulary", [1, 31, 64, 331])
def test_sampling_with_every_stage(isa, vocabulary, rng):
    logits, last = rng.standard_normal(vocabulary, np.float32), np.array([vocabulary - 1], np.int32)
    words, history, bias = -(-vocabulary // WIDTH), np.repeat(last, 3), np.array([100], np.float32)
    scratch, mask = np.empty(words * WIDTH, np.float32), np.full(words, -1, np.int32)
    stages = {"penalty": 1.1, "biases": 1, "biased_tokens": last, "bias_values": bias, "top_p": 0.9, "min_p": 0.01}
    for greedy in (0, 1):
        settings = Settings.pack(vocabulary=vocabulary, scratch=scratch, coldness=1, top_k=5, greedy=greedy, **stages)
        assert compile_kernel(isa, choose_token)(settings, logits, 3, 1, mask, history) == last
    assert [token for token, _ in logprobs(logits, 0, 20).top] == np.argsort(-logits)[:20].tolist()


def relative_error(format, stored, x):
    return np.linalg.norm(dequantize(format, stored) - x) / np.linalg.norm(x)


@pytest.mark.parametrize("format", FORMATS.values(), ids=lambda format: format.name)
def test_encoding(isa, format, rng):
    for rows, blocks in ((1, 1), (19, 3)):
        x = rng.standard_normal((rows, blocks * format.block)).astype(np.float16)
        for importance in (None, rng.uniform(0.5, 1, x.shape[1]).astype(np.float32)):
            stored = Encoder(F16, format, isa)(x.view(np.uint8), importance)
            assert relative_error(format, stored, x.astype(np.float32)) < 0.5


@pytest.mark.parametrize(
    "format",
    [
        *(format for format in FORMATS.values() if format.block > 1),
        GroupedFormat("int3", 77, 20, F16, zero_points=True),
        GroupedFormat("int4", 96, 32, F16),
        GroupedFormat("e4m3", 523, 523, BF16),
    ],
    ids=lambda format: format.name,
)
def test_rounding(isa, format, rng, monkeypatch):
    monkeypatch.setenv("SKERRY_ISA", isa.name)
    columns = format.block * (1 if isinstance(format, GroupedFormat) else 3)
    inputs = rng.standard_normal((4 * columns, columns), np.float32)
    for rows, metric in ((1, None), (19, Metric(inputs.T @ inputs))):
        x = rng.standard_normal((rows, columns), np.float32)
        assert relative_error(format, round_matrix(x, format, metric), x) < 0.6
