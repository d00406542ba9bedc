from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from skerry.backends.torch.cache import PagedCache
from skerry.backends.torch.executor import TorchExecutor
from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.cache.layout import KeysAndValues
from skerry.checkpoints.checkpoint import StoredTensor
from skerry.executor import Chunk
from skerry.formats import FORMATS
from skerry.ops import Heads, Rotation, Routing
from skerry.weights import Weight
from tests.blocks import random_stored
from tests.models.running import LIMITS, PROMPT, TOKENS, assert_same_logits, load, torch_logits
from tests.tiny import load_reference


@pytest.mark.parametrize("name", FORMATS)
def test_weights_decode_as_the_gguf_package_does(tmp_path, name):
    stored = random_stored(FORMATS[name], 3 * 5, 256, np.random.default_rng(0))
    (tmp_path / "data").write_bytes(b"odd" + stored.tobytes())
    part = StoredTensor("w", FORMATS[name], (3, 5, 256), tmp_path / "data", 3)
    weight, weights = Weight("w", "w", "expert", 0, part.shape, (part,)), TorchWeights()
    expected = gguf.dequantize(stored, gguf.GGMLQuantizationType[name]).reshape(part.shape)
    np.testing.assert_array_equal(weights.floats(weight), expected)
    np.testing.assert_array_equal(weights.floats(weight, (2, slice(3, 4))), expected[2, 3:4])
    np.testing.assert_array_equal(weights.floats(weight, (1, torch.tensor([4, 0, 4]))), expected[1, [4, 0, 4]])
    assert weights.packed(weight).nbytes == stored.nbytes


@pytest.mark.parametrize("variant", ["llama-biases", "granite"])
def test_gradients_without_a_cache_are_those_of_transformers(tiny, variant):
    decoder, reference = load(tiny(variant).folder).decoder, load_reference(tiny(variant).folder)
    sequences, weights = [TOKENS[:20], TOKENS[20:33]], TorchWeights()
    leaves = {weight: torch.tensor(weight.floats(), requires_grad=True) for weight in decoder.weights}
    for weight, leaf in leaves.items():
        weights.substitute(weight, leaf)
    ours = decoder.forward(TorchOps(weights, [Chunk(tokens, 0, (), len(tokens)) for tokens in sequences]))
    theirs = torch.cat([reference(torch.tensor([tokens])).logits[0] for tokens in sequences])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)

    (ours.logsumexp(-1).sum() + theirs.logsumexp(-1).sum()).backward()
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    for weight, leaf in leaves.items():
        assert leaf.grad.abs().max() > 0
        if weight.role not in ("router", "expert"):  # transformers renames those as it loads
            torch.testing.assert_close(leaf.grad, expected[weight.name], rtol=1e-3, atol=1e-3)


def test_a_large_weight_is_decoded_in_tiles(tiny, monkeypatch):
    monkeypatch.setattr("skerry.backends.torch.ops.products._DECODED_AT_ONCE", 192 * 50)
    assert_same_logits(torch_logits(load(tiny("granite").folder)), tiny("granite").logits)


def test_unused_pages_cost_nothing(tiny):
    executor = TorchExecutor(load(tiny("llama").folder).decoder, replace(LIMITS, pages=10**12))
    assert_same_logits(executor.run([replace(PROMPT, pages=(10**12 - 1, 0, 10**6))]), tiny("llama").logits)


def test_state_must_suit_the_range_of_blocks(tiny):
    decoder = load(tiny("llama").folder).decoder
    for blocks, state in [(range(1, 3), None), (range(1, 3), np.zeros((1, 192))), (range(2), np.zeros((150, 192)))]:
        with pytest.raises(ValueError, match="state"):
            TorchExecutor(decoder, LIMITS, blocks).run([PROMPT], state)


def test_routing_ties_go_to_the_lower_index():
    logits = torch.zeros(1, 40).index_fill(1, torch.tensor([30]), np.log(2))
    routes = TorchOps(TorchWeights(), [PROMPT]).route(logits, Routing(40, 3))
    assert routes.experts.tolist() == [[30, 0, 1]]
    np.testing.assert_allclose(routes.weights, [[0.5, 0.25, 0.25]], rtol=1e-6)


@pytest.mark.parametrize(("interleaved", "expected"), [(True, [-2, 1, 3, 4, 5, 6]), (False, [-3, 2, 1, 4, 5, 6])])
def test_partial_rotation_and_saturating_cache(interleaved, expected):
    heads = Heads(1, KeysAndValues(0, 1, 6), Rotation((np.pi / 2, 0.0), interleaved), 1.0)
    ops = TorchOps(TorchWeights(), [Chunk([0, 0], 0, (0,), 2)], PagedCache(torch.device("cpu")))
    x = torch.arange(1.0, 7.0).repeat(2, 1)
    queries = ops.rotate_and_cache(x, x, x * 1e5, heads)
    np.testing.assert_allclose(queries, [x[0], expected], atol=1e-6)
    np.testing.assert_allclose(ops.attend(queries, heads), 65504, rtol=1e-6)


def test_on_host_runs_numpy_and_leaves_its_input_alone():
    x = torch.ones(2, 3)
    doubled = TorchOps(TorchWeights(), [PROMPT]).on_host(x, lambda array: np.multiply(array, 2, out=array))
    assert (doubled.sum(), x.sum()) == (12, 6)
