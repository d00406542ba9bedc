import os
from contextlib import closing

import numpy as np
import pytest

import skerry
from skerry.backends.cpu.descriptor import RowSet
from skerry.backends.cpu.executor import CpuExecutor
from skerry.backends.cpu.kernels.matmul import Group
from skerry.executor import Chunk, Limits
from tests.models.running import LIMITS, load
from tests.tiny import save_tiny


def test_a_quantized_model_gives_the_same_bits_whatever_the_batch_chunks_and_threads(tmp_path):
    save_tiny(tmp_path, "granitemoe", hidden_size=256, max_position_embeddings=1024)
    decoder = load(
        skerry.quantize(tmp_path, tmp_path / "model.gguf", scheme="Q4_K_M", effort="fast", progress=False).path
    ).decoder
    assert {weight.format.name for weight in decoder.weights} == {"F32", "Q4_K", "Q6_K", "Q5_0", "Q8_0"}
    limits, rng = Limits(700, 1024, 32, 4), np.random.default_rng(0)
    tokens, other = rng.integers(0, 331, (2, 600)).tolist()
    with closing(CpuExecutor(decoder, limits, threads=1)) as executor:
        whole = executor.run([Chunk(tokens, 0, range(10), 600)]).copy()
    for threads in (2, 5, 64):
        with closing(CpuExecutor(decoder, limits, threads=threads)) as executor:
            start = 0
            for count in (1, 254, 3, 1, 7, 250, 1, 1, 82):
                neighbours = [Chunk(other[: rng.integers(1, 40)], 0, [i], 0, i + 1) for i in range(rng.integers(4))]
                chunk = Chunk(tokens[start : start + count], start, range(31, 21, -1), count)
                np.testing.assert_array_equal(executor.run([*neighbours, chunk]), whole[start : start + count])
                start += count


@pytest.mark.parametrize("variant", ["granite", "deepseek-v3", "qwen4-moe-two-tables"])
def test_the_last_layer_computes_only_the_outputs_and_counts_every_token(tiny, variant):
    decoder = load(tiny(variant).folder).decoder
    tokens = np.random.default_rng(0).integers(0, decoder.vocabulary, 100).tolist()

    def step(*outputs):
        chunks = [Chunk(tokens[50 * i : 50 * i + 50], 0, [i], count, i) for i, count in enumerate(outputs)]
        executor.start_clock()
        logits = executor.run(chunks).copy()
        work = sum(sum(stage.work[1:]) for stage in executor.stop_clock() if stage.operation == "experts")
        return logits, executor.fired_experts(), work

    with closing(CpuExecutor(decoder, LIMITS, threads=2)) as executor:
        whole, fired, most_work = step(50, 50)
        for first, second in ((0, 0), (1, 30), (0, 1), (0, 0)):
            logits, counts, work = step(first, second)
            np.testing.assert_array_equal(logits, np.concatenate([whole[50 - first : 50], whole[100 - second :]]))
            np.testing.assert_equal(counts, fired)
            assert work == pytest.approx(most_work * (1 - (1 - (first + second) / 100) / len(fired)))


def test_an_interrupted_description_does_not_spoil_the_next(monkeypatch):
    rows, pack = RowSet.dense(512), Group.pack
    rows.resize(512)
    expected = rows.groups.copy()

    def interrupt_after_one(first, count):
        if first:
            raise KeyboardInterrupt
        return pack(first=first, count=count)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Group, "pack", interrupt_after_one)
        rows.resize(200)
    rows.resize(512)
    np.testing.assert_array_equal(rows.groups, expected)


def test_sizes_beyond_the_kernels_are_refused(tmp_path):
    save_tiny(tmp_path, hidden_size=257, num_attention_heads=257, num_key_value_heads=1, head_dim=2)
    with pytest.raises(skerry.SkerryError, match=r"257 query heads for each key head.*at most 256"):
        skerry.load(tmp_path)


def test_a_file_that_changes_after_its_header_was_read_is_refused(tmp_path):
    save_tiny(tmp_path)
    decoder = load(tmp_path).decoder
    os.truncate(tmp_path / "model.safetensors", 100)
    with pytest.raises(skerry.SkerryError, match=r"model\.safetensors changed"):
        CpuExecutor(decoder, LIMITS)
