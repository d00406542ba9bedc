"""Prefix reuse through real executors. Equal completions have equal log probabilities, and so equal logits."""

import os
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

import skerry
from skerry import SkerryError
from skerry.api.inspection import inspect
from skerry.api.measuring.benchmarking import Workload, benchmark
from skerry.api.starting import persistence
from tests.models.variants.qwen4 import QWEN4
from tests.tiny import save_tiny

PROMPT = random.Random(0).choices(range(250), k=150)
OPTIONS = {"max_tokens": 4, "seed": 1, "ignore_eos": True, "logprobs": 20}


@pytest.fixture
def prefixes(tmp_path, monkeypatch):
    """Moves the saved prefixes alone, so that kernels are not compiled again."""
    monkeypatch.setattr(persistence, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "prefixes"


def assert_hits_change_nothing(folder, **loading):
    with skerry.load(folder, persist_cache="64MiB", **loading) as model:
        expected = model.generate(PROMPT, reuse_prefix=False, **OPTIONS)
        answers = model.generate_batch([PROMPT] * 2, **OPTIONS)
    with skerry.load(folder, persist_cache="64MiB", **loading) as model:
        answers += [model.generate(PROMPT, **OPTIONS) for _ in range(2)]
    assert [answer.cached_tokens for answer in answers] == [0, 128, 128, 128]
    for answer in answers:
        if loading.get("backend") == "torch":
            assert dict(answer.logprobs[0].top) == pytest.approx(dict(expected.logprobs[0].top), abs=2e-3)
        else:
            assert answer == expected


@pytest.mark.parametrize("kv", ["f16", "q8", "q4"])
def test_hits_from_neighbours_memory_and_disk_change_no_bit(tiny, prefixes, kv):
    assert_hits_change_nothing(tiny.folder, kv=kv)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_hits_restore_states_index_keys_and_ngram_history(tmp_path, prefixes, backend):
    save_tiny(tmp_path / "model", "qwen4_exp_text", **QWEN4)
    assert_hits_change_nothing(tmp_path / "model", backend=backend)


def test_the_disk_serves_only_the_same_files_and_format_and_only_on_request(tiny, tmp_path, prefixes):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")

    def cached_tokens(**loading):
        with skerry.load(folder, **loading) as model:
            return model.generate(PROMPT, max_tokens=1).cached_tokens

    assert (cached_tokens(), prefixes.exists()) == (0, False)
    assert [cached_tokens(persist_cache=1 << 26, kv=kv) for kv in ("f16", "q8", "f16")] == [0, 0, 128]
    assert cached_tokens() == 0
    os.utime(folder / "model.safetensors", (1, 1))
    assert cached_tokens(persist_cache=1 << 26) == 0


@pytest.mark.parametrize("kv", ["f16", "q8", "q4"])
def test_pages_that_held_nan_are_not_kept_and_do_not_harm_their_next_owner(tiny, tmp_path, kv):
    weights = shutil.copytree(tiny.folder, tmp_path / "model") / "model.safetensors"
    tensors = load_file(tiny.folder / weights.name)
    tensors["model.embed_tokens.weight"][255] = float("nan")
    save_file(tensors, weights)
    with skerry.load(weights.parent, kv=kv) as model:
        expected = model.generate(PROMPT[:70], reuse_prefix=False, **OPTIONS)
        with pytest.raises(SkerryError, match="are NaN"):
            model.generate([*PROMPT[:66], 255, *PROMPT * 2], **OPTIONS)
        assert model.statistics().cached_pages == 0
        assert model.generate(PROMPT[:70], **OPTIONS) == expected


def test_the_cache_keeps_to_its_size(tiny):
    with skerry.load(tiny.folder, prefix_cache=3 * 64 * inspect(tiny.folder).cache_bytes_per_token) as model:
        for first in range(4):
            model.generate(PROMPT[first:], max_tokens=1)
        assert (model.statistics().cached_pages, model.statistics().held_pages) == (3, 0)


@pytest.mark.parametrize("size", [True, -1, "lots", "8 GiBs"])
def test_a_bad_size_is_refused(tiny, size):
    with pytest.raises(SkerryError, match="persist_cache must be a size"):
        skerry.load(tiny.folder, persist_cache=size)


def test_logits_and_benchmarks_stay_out_of_the_cache(model):
    model.generate(PROMPT, max_tokens=1)
    before = model.statistics()
    assert len(model.logits(PROMPT)) == len(PROMPT)
    for _ in range(2):
        benchmark(model, [Workload("prompt", 130)], repeats=1, progress=False)
    after = model.statistics()
    assert (after.cached_tokens, after.cached_pages) == (before.cached_tokens, before.cached_pages)
