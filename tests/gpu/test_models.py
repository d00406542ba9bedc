"""Every architecture and quantized layout, briefly. On a GPU, tests/models and tests/layouts run them at length."""

import json

import numpy as np
import pytest

from skerry.backends.torch.executor import TorchExecutor
from skerry.backends.triton.executor import TritonExecutor
from skerry.backends.triton.kernels import products, recurrent, rotation
from skerry.backends.triton.tiles import Tile
from skerry.executor import Chunk
from skerry.layers.decoder import find
from skerry.ops import Heads, Routing
from skerry.weights import Weight
from tests.gpu.comparison import MODEL, ON_GPU, assert_close
from tests.layouts.make_fixtures import FIXTURES, RECIPES
from tests.models.conftest import saved_variant
from tests.models.running import LIMITS, PAGES, TOKENS, load
from tests.models.variants import VARIANTS

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")
WITHOUT_KERNELS = {"attend_indexed", "embed_ngrams", "spread", "merge", "agreement"}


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


def kind_of(block):
    windows = [bool(heads.window) for heads in find(block, Heads)]
    return len(find(block, Weight)), len(find(block, Routing)), *windows


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_block_of_each_kind_against_the_torch_backend(tmp_path_factory, variant):
    decoder, chunks = (
        load(saved_variant(tmp_path_factory.getbasetemp(), variant).folder).decoder,
        [Chunk(TOKENS[:2], 0, PAGES, 2)],
    )
    for index in {kind_of(block): index for index, block in enumerate(decoder.blocks)}.values():
        state = TorchExecutor(decoder, LIMITS, range(index)).run(chunks) if index else None
        ours, reference = (kind(decoder, LIMITS, range(index, index + 1)) for kind in (TritonExecutor, TorchExecutor))
        assert_close(ours.run(chunks, state), reference.run(chunks, state), MODEL / 2)
        assert ours.latest_ops.used_torch <= WITHOUT_KERNELS


@pytest.mark.parametrize("fixture", RECIPES)
def test_layout(fixture):
    tokens = json.loads((FIXTURES / fixture / "expected.json").read_text())["tokens"][:2]
    logits = TritonExecutor(load(FIXTURES / fixture).decoder, LIMITS).run([Chunk(tokens, 0, PAGES, 2)])
    # Float16 operands can tip a later rounding to int8.
    assert_close(logits, np.load(FIXTURES / fixture / "logits.npy")[:2], 3 * MODEL if "w8a8" in fixture else MODEL)
