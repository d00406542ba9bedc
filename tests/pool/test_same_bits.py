"""A pool changes where experts lie and when they run, and no bit of any logit."""

from contextlib import closing

import gguf
import numpy as np
import pytest

import skerry
from skerry.backends.cpu.executor import CpuExecutor
from skerry.backends.cpu.pool import least_pool_bytes
from skerry.checkpoints import open_checkpoint
from skerry.checkpoints.gguf_writer import typed_metadata
from skerry.executor import Chunk
from skerry.layers.decoder import find
from skerry.layers.feedforward import RoutedExperts
from tests.layouts.make_fixtures import FIXTURES
from tests.models.running import LIMITS, load
from tests.tiny import save_tiny


def least(decoder):
    return least_pool_bytes(find(decoder, RoutedExperts))


def expert_bytes(decoder):
    return sum(weight.nbytes for weight in decoder.weights if weight.role == "expert")


def steps(executor, vocabulary):
    """A prompt, single tokens, and ragged batches. Gives every step's logits and its counts of experts."""
    tokens = np.random.default_rng(0).integers(0, vocabulary, 260).tolist()
    batches = [[Chunk(tokens[:230], 0, range(4), 230)]]
    batches += [[Chunk([tokens[at]], at, range(4), 1)] for at in range(230, 240)]
    batches += [[Chunk([tokens[240 + i]], 240 + i, range(4), 1), Chunk(tokens[i:9], 0, [5], 2, 1)] for i in range(3)]
    return [(executor.run(batch).copy(), executor.fired_experts()) for batch in batches]


def assert_same_bits(decoder):
    with closing(CpuExecutor(decoder, LIMITS, threads=1)) as executor:
        expected = steps(executor, decoder.vocabulary)
    for size, threads in ((least(decoder), 1), (least(decoder) + expert_bytes(decoder) // 2, 2)):
        with closing(CpuExecutor(decoder, LIMITS, threads=threads, pool_bytes=size)) as executor:
            np.testing.assert_equal(steps(executor, decoder.vocabulary), expected)
            assert executor.pool.experts_read > len(executor.pool.slots.states) // 2
            assert 0 < executor.pool.slots.held < size


@pytest.mark.parametrize(
    "variant",
    ["granite", "deepseek-v3", "gpt-oss", "kimi-linear", "qwen4-moe-two-tables"],
)
def test_architectures(tiny, variant):
    assert_same_bits(load(tiny(variant).folder).decoder)


@pytest.mark.parametrize(
    "fixture", ["gptq_moe_ordered", "auto_round_mixed_experts", "ct_w8a8_static_moe", "fp8_fused", "mxfp4"]
)
def test_quantized_checkpoints(fixture):
    assert_same_bits(load(FIXTURES / fixture).decoder)


def split(path, folder):
    folder.mkdir()
    whole, writer = open_checkpoint(path), gguf.GGUFWriter(folder / "model.gguf", "", split_max_tensors=5)
    for key, entry in typed_metadata(whole).items():
        value = entry.value.tolist() if isinstance(entry.value, np.ndarray) else entry.value
        writer.add_key_value(key, value, entry.type, entry.sub_type)
    for name, tensor in whole.tensors.items():
        writer.add_tensor(name, tensor.read(), raw_dtype=gguf.GGMLQuantizationType[tensor.format.name])
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return folder


@pytest.mark.parametrize("free", [0, 1 << 40])
def test_a_split_gguf_in_small_pieces_with_and_without_the_page_cache(tmp_path, monkeypatch, free):
    monkeypatch.setattr("skerry.backends.cpu.pool.pool.free_memory", lambda: free)
    monkeypatch.setattr("skerry.backends.cpu.pool.experts._PIECE_BYTES", 5000)
    save_tiny(tmp_path, "granitemoe", hidden_size=256, max_position_embeddings=1024)
    made = skerry.quantize(tmp_path, tmp_path / "model.gguf", scheme="Q4_K_M", effort="fast", progress=False)
    decoder = load(split(made.path, tmp_path / "split")).decoder
    assert len({part.path for weight in decoder.weights for part in weight.parts if weight.role == "expert"}) > 1
    assert_same_bits(decoder)


def test_a_range_of_blocks(tiny):
    decoder, chunk = load(tiny("granite").folder).decoder, Chunk(range(40), 0, [0], 40)
    with closing(CpuExecutor(decoder, LIMITS)) as whole:
        expected = whole.run([chunk])
    state = None
    for blocks in (range(1), range(1, len(decoder.blocks))):
        with closing(CpuExecutor(decoder, LIMITS, blocks, pool_bytes=least(decoder))) as part:
            state = part.run([chunk], state)
    np.testing.assert_array_equal(state, expected)
