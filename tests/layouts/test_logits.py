"""Quantized checkpoints from end to end, against transformers on the weights that each tool dequantizes."""

import contextlib
import json

import numpy as np
import pytest

from skerry.executor import Chunk
from tests.layouts.make_fixtures import FIXTURES, RECIPES
from tests.models.conftest import EXECUTORS
from tests.models.running import LIMITS, load, relative_errors


@pytest.mark.parametrize("backend", EXECUTORS)
@pytest.mark.parametrize("fixture", RECIPES)
def test_logits(fixture, backend):
    tokens = json.loads((FIXTURES / fixture / "expected.json").read_text())["tokens"]
    expected = np.load(FIXTURES / fixture / "logits.npy")
    with contextlib.closing(EXECUTORS[backend](load(FIXTURES / fixture).decoder, LIMITS, None)) as executor:
        logits = executor.run([Chunk(tokens, 0, (0,), len(tokens))])
    errors = relative_errors(logits, expected)
    # Activations are rounded to int8 per 32 on the CPU, where the layout does not say how. Any rounding can tip a
    # router or a later rounding, so a few tokens may be further off.
    rounds_freely = backend == "cpu" and "fp8" not in fixture and "w8a8" not in fixture
    rounds_freely |= backend == "triton" and "w8a8" in fixture  # float16 operands tip roundings in every token
    assert np.quantile(errors, 0.8) < (0.03 if rounds_freely else 0.002)
