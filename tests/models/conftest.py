import contextlib
import functools
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from skerry.backends.cpu.executor import CpuExecutor
from skerry.backends.torch.executor import TorchExecutor
from tests.models.running import LIMITS, TOKENS, relative_errors
from tests.models.variants import VARIANTS
from tests.tiny import reference_logits, save_tiny

# To put a backend through every test of a forward pass, add its executor here.
EXECUTORS = {"torch": TorchExecutor, "cpu": CpuExecutor}
if torch.cuda.is_available() and find_spec("triton"):  # tests/gpu has the cases that suit the interpreter
    from skerry.backends.triton.executor import TritonExecutor

    EXECUTORS["triton"] = TritonExecutor


@contextlib.contextmanager
def logits_as_on_a_gpu(module):
    """Float16 operands may swap two experts that nearly tie, so a test's tokens are judged together, at its end."""
    errors = []

    def note(actual, expected):
        assert actual.shape == expected.shape
        errors.extend(relative_errors(actual, expected))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "assert_same_logits", note, raising=False)
        yield
    if errors:
        assert np.isfinite(errors).all()
        # Most variants are near 2e-3. Rounding the torch backend's operands alike gives 1.2e-2 for qwen3.5.
        assert np.median(errors) < 2e-2
        assert np.quantile(errors, 0.9) < 0.15


@pytest.fixture(params=EXECUTORS)
def make_executor(request):
    with contextlib.ExitStack() as executors:
        if request.param == "triton":
            executors.enter_context(logits_as_on_a_gpu(request.module))

        def make(decoder, blocks=None):
            return executors.enter_context(contextlib.closing(EXECUTORS[request.param](decoder, LIMITS, blocks)))

        yield make


@dataclass(frozen=True)
class Tiny:
    folder: Path
    reference: object  # the transformers model
    logits: np.ndarray  # its logits for TOKENS


@functools.cache
def saved_variant(root, variant):
    architecture, config = VARIANTS[variant]
    folder = root / f"tiny-{variant}"
    reference = save_tiny(folder, architecture, **config)
    return Tiny(folder, reference, reference_logits(reference, TOKENS))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the variant of that name, which tests must leave as it is."""
    return functools.partial(saved_variant, tmp_path_factory.getbasetemp())
