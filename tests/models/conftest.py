import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from skerry.backends.cpu.executor import CpuExecutor
from skerry.backends.torch.executor import TorchExecutor
from tests.models.running import LIMITS, TOKENS
from tests.models.variants import VARIANTS
from tests.tiny import reference_logits, save_tiny

# To put a backend through every test of a forward pass, add its executor here.
EXECUTORS = {"torch": TorchExecutor, "cpu": CpuExecutor}


@pytest.fixture(params=EXECUTORS)
def make_executor(request):
    with contextlib.ExitStack() as executors:

        def make(decoder, blocks=None):
            return executors.enter_context(contextlib.closing(EXECUTORS[request.param](decoder, LIMITS, blocks)))

        yield make


@dataclass(frozen=True)
class Tiny:
    folder: Path
    reference: object  # the transformers model
    logits: np.ndarray  # its logits for TOKENS


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the variant of that name, which tests must leave as it is."""

    @functools.cache
    def saved(variant):
        architecture, config = VARIANTS[variant]
        folder = tmp_path_factory.mktemp(variant)
        reference = save_tiny(folder, architecture, **config)
        return Tiny(folder, reference, reference_logits(reference, TOKENS))

    return saved
