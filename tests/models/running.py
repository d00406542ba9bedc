"""Loading a model, running one prompt, and comparing logits."""

import numpy as np

from skerry.backends.torch.executor import TorchExecutor
from skerry.checkpoints import open_checkpoint
from skerry.executor import Chunk, Limits
from skerry.models import build_model

LIMITS = Limits(step_tokens=256, context=512, pages=16, slots=4)
TOKENS = np.random.default_rng(0).integers(0, 331, 150).tolist()
PAGES = (9, 2, 5)
PROMPT = Chunk(TOKENS, 0, PAGES, len(TOKENS))


def load(path):
    return build_model(open_checkpoint(path))


def torch_logits(model):
    return TorchExecutor(model.decoder, LIMITS).run([PROMPT])


def relative_errors(actual, expected):
    """For each token."""
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_same_logits(actual, expected):
    """Logits spread by about 1. The tolerance covers cached values that round to the neighbouring float16."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=4e-3)
