"""Whole steps against the torch backend: eager and replayed, over ranges of blocks, and when memory runs short."""

import gc
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import triton

from skerry.backends.starting import start_on
from skerry.backends.torch.executor import TorchExecutor
from skerry.backends.triton.device import open_device
from skerry.backends.triton.executor import TritonExecutor
from skerry.errors import SkerryError
from skerry.executor import Chunk, Limits
from skerry.planning.placement import Device
from tests.gpu.comparison import DEVICE, MODEL, ON_GPU, assert_close, assert_mostly_close, needs_gpu
from tests.gpu.random_models import QWEN3_30B_A3B, Sizes, random_decoder

LIMITS = Limits(step_tokens=96, context=512, pages=400)
DENSE = (
    Sizes(2, 576, 1536, 9, 3, 64, 49155, tied=True, bias=True) if ON_GPU else Sizes(2, 32, 32, 2, 1, 16, 35, tied=True)
)
# Every expert is active, since rounding may swap two that nearly tie.
SPARSE = Sizes(2, 896, 1408, 14, 2, 80, 1001, 4, 4, True) if ON_GPU else Sizes(1, 32, 32, 2, 1, 16, 35, 2, 2, True)


def steps():
    """Prompts, then batches that repeat their shapes, change bucket and make the cache grow."""
    rng, lengths = np.random.default_rng(0), [0] * 5
    plan = [{0: (5, 0)}, {0: (1, 1), 1: (3, 2)}, {1: (1, 1)}]  # sequence: (tokens, outputs)
    if ON_GPU:
        plan += [{0: (96, 1)}] * 3 + [{1: (96, 0)}] * 2 + [{1: (1, 1)}] * 2
        plan += [dict.fromkeys(range(count), (1, 1)) for count in (2, 2, 5, 5, 1, 1, 5, 2, 3, 3)]
    for step in plan:
        chunks = []
        for index, (tokens, outputs) in step.items():
            pages = range(40 * index, 40 * index + 8)
            chunks.append(Chunk(rng.integers(35, size=tokens).tolist(), lengths[index], pages, outputs))
            lengths[index] += tokens
        yield chunks


def test_a_model_with_experts(weights):
    decoder = random_decoder(weights, SPARSE, "Q4_0", "Q8_0")
    ours, reference = TritonExecutor(decoder, LIMITS), TorchExecutor(decoder, LIMITS, device=DEVICE)
    for chunks in steps():
        assert_close(ours.run(chunks), reference.run(chunks), MODEL)


def test_a_dense_model_in_two_ranges_of_blocks(weights):
    decoder = random_decoder(weights, DENSE, "Q5_0", "BF16")
    first, second = (TritonExecutor(decoder, LIMITS, range(block, block + 1)) for block in (0, 1))
    reference = TorchExecutor(decoder, LIMITS, device=DEVICE)
    assert decoder.blocks[1].attention.query not in first.resident.projections
    for chunks in steps():
        assert_close(second.run(chunks, first.run(chunks)), reference.run(chunks), MODEL)


@needs_gpu
def test_blocks_of_a_large_model_that_picks_8_of_128_experts(weights):
    decoder = random_decoder(weights, replace(QWEN3_30B_A3B, layers=2))
    tokens = np.random.default_rng(0).integers(decoder.vocabulary, size=104).tolist()
    chunks = [Chunk(tokens[:96], 0, [1, 0], 96), *(Chunk([tokens[at]], at, [1, 0], 1) for at in range(96, 104))]
    executors = TritonExecutor(decoder, LIMITS), TorchExecutor(decoder, LIMITS, device=DEVICE)
    ours, reference = (np.concatenate([executor.run([chunk]) for chunk in chunks]) for executor in executors)
    assert_mostly_close(ours, reference)
    assert_close(ours[96:], reference[96:], 10 * MODEL)


@needs_gpu
def test_decoding_is_replayed_unless_it_calls_the_host(weights, monkeypatch):
    seen, replays, replay = [], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    @dataclass(frozen=True)
    class Watch:
        def forward(self, ops, x):
            return ops.on_host(x, lambda array: seen.append(array) or array)

    decoder = random_decoder(weights, DENSE, "Q5_0", "BF16")
    for model in (decoder, replace(decoder, blocks=(*decoder.blocks, Watch()))):
        executor = TritonExecutor(model, LIMITS)
        for position in range(3):
            executor.run([Chunk([1], position, [0], 1)])
    assert (len(replays), len(seen)) == (2, 3)


@needs_gpu
def test_a_cache_larger_than_the_gpu_costs_nothing_until_it_is_used(weights):
    decoder, before = random_decoder(weights, DENSE, "Q5_0", "BF16"), torch.cuda.memory_allocated()
    executor = TritonExecutor(decoder, Limits(96, 512, 1 << 24))
    assert 8 <= executor.limits.pages < torch.cuda.mem_get_info()[1] / executor.resident.page_bytes
    expected = executor.run([Chunk([1], 0, [0], 1)])
    assert torch.cuda.memory_allocated() - before < 100 << 20

    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1e8) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(SkerryError, match=r"ran out of memory.*--context"):
            executor.run([Chunk([1], 0, [executor.limits.pages - 1], 1)])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert np.array_equal(executor.run([Chunk([1], 0, [0], 1)]), expected)
    executor.close()
    gc.collect()  # the error's traceback holds a layer's cache
    assert torch.cuda.memory_allocated() - before < 1 << 20


@needs_gpu
def test_weights_larger_than_the_gpu_are_refused_before_loading(weights):
    decoder = random_decoder(weights, replace(DENSE, layers=400, experts=256, active=1), "Q8_0", "Q8_0")
    with pytest.raises(SkerryError, match=r"weights take 27\d\.\d\d GiB.*free"):
        TritonExecutor(decoder, LIMITS)


def test_a_page_that_cannot_be_restored_for_want_of_memory_is_explained(weights, monkeypatch):
    def resize_cache(pages):
        raise torch.OutOfMemoryError

    decoder = random_decoder(weights, DENSE, "Q8_0", "Q8_0")
    executor, memory = start_on(Device("cuda:0", "triton"), decoder, LIMITS, range(2), 1, None)
    monkeypatch.setattr(executor.resident, "resize_cache", resize_cache)
    with pytest.raises(SkerryError, match=r"ran out of memory while restoring.*--context"):
        memory.write_page(0, np.zeros(executor.resident.page_bytes, np.uint8))


def test_an_amd_card_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with triton.knobs.runtime.scope(), pytest.raises(SkerryError, match="built without CUDA"):
        triton.knobs.runtime.interpret = False
        open_device("cuda:0")


def test_an_absent_device_is_named(weights):
    with triton.knobs.runtime.scope(), pytest.raises(SkerryError, match=r"cuda:99 is not available.*cpu"):
        triton.knobs.runtime.interpret = False
        TritonExecutor(random_decoder(weights, DENSE, "Q5_0", "BF16"), LIMITS, device="cuda:99")
