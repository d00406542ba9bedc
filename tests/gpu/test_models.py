"""Every architecture and quantized layout, briefly. On a GPU, tests/models and tests/layouts run them at length."""

import json

import numpy as np
import pytest

from skerry.backends.triton import resident
from skerry.backends.triton.executor import TritonExecutor
from skerry.backends.triton.kernels import products, recurrent, rotation
from skerry.backends.triton.tiles import Tile
from skerry.executor import Chunk
from tests.gpu.comparison import MODEL, ON_GPU, assert_close
from tests.layouts.make_fixtures import FIXTURES, RECIPES
from tests.models.conftest import saved_variant
from tests.models.running import LIMITS, PAGES, TOKENS, load
from tests.models.variants import VARIANTS

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")
WITHOUT_KERNELS = {"attend_indexed", "embed_ngrams", "spread", "merge", "agreement"}
PRODUCTS = {"embed", "linear", "feedforward", "experts"}


@pytest.fixture(autouse=True)
def large_tiles(monkeypatch):
    """The interpreter's time goes by the number of programs. The other tests keep the true sizes."""
    if not ON_GPU:
        monkeypatch.setattr(products, "dense_tile", lambda *_: Tile(16, 512, 8))
        monkeypatch.setattr(products, "vector_tile", lambda *_: Tile(1, 256, 8))
        monkeypatch.setattr(products, "grouped_tile", lambda *_: Tile(16, 256, 8))
        monkeypatch.setattr(recurrent, "CHANNELS_AT_ONCE", 512)
        monkeypatch.setattr(recurrent, "VALUES_AT_ONCE", 64)
        monkeypatch.setattr(rotation, "_HEADS_AT_ONCE", 8)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tmp_path_factory, monkeypatch, variant):
    """Products would take the interpreter minutes, so here it leaves them to torch, except in latent attention."""
    if not ON_GPU:
        monkeypatch.setattr(resident, "can_pack", lambda weight: weight.role == "attention" and len(weight.shape) == 3)
    tiny = saved_variant(tmp_path_factory.getbasetemp(), variant)
    executor = TritonExecutor(load(tiny.folder).decoder, LIMITS)
    assert_close(executor.run([Chunk(TOKENS[:2], 0, PAGES, 1)]), tiny.logits[1:2], 2 * MODEL)
    assert executor.latest_ops.used_torch <= WITHOUT_KERNELS | (set() if ON_GPU else PRODUCTS)


@pytest.mark.parametrize("fixture", RECIPES)
def test_layout(fixture):
    tokens = json.loads((FIXTURES / fixture / "expected.json").read_text())["tokens"][:2]
    logits = TritonExecutor(load(FIXTURES / fixture).decoder, LIMITS).run([Chunk(tokens, 0, PAGES, 2)])
    # Float16 operands can tip a later rounding to int8.
    assert_close(logits, np.load(FIXTURES / fixture / "logits.npy")[:2], 3 * MODEL if "w8a8" in fixture else MODEL)
