from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from skerry.errors import SkerryError
from skerry.formats import F16
from skerry.quantization.tuning import block, journal, tune
from skerry.quantization.tuning.ops import GroupedOps
from skerry.quantization.tuning.placed import PlacedMatrices
from tests.blocks import act_order
from tests.damage import rot
from tests.models import conftest
from tests.models.running import load
from tests.quantization.tuning_support import divergence, holding, rounded_plainly, stored

tiny = conftest.tiny
TEXT = np.random.default_rng(0).integers(0, 331, (8, 32)).tolist()
TRAINING, HELD_OUT, UNSEEN = [*TEXT[:3], TEXT[3][:1]], TEXT[4:6], TEXT[6:]


def tuned(decoder, rounded, folder, training=TRAINING, **options):
    def keep(weight, rows):
        return holding(weight, rounded[weight].format, rows)

    folder.mkdir(exist_ok=True)
    return tune(decoder, rounded, training, HELD_OUT, keep, folder, **{"steps": 3} | options)


@pytest.fixture(scope="module")
def granite(tiny, tmp_path_factory):
    """The model, its rounded weights, and the bytes of an undisturbed run."""
    decoder = load(tiny("granite").folder).decoder
    rounded = rounded_plainly(decoder)
    return decoder, rounded, stored(tuned(decoder, rounded, tmp_path_factory.mktemp("tuned")))


@pytest.mark.parametrize("variant", ["llama-biases", "deepseek-v3", "gpt-oss", "kimi-linear", "qwen4-exp"])
def test_tuning_lowers_the_divergence_on_unseen_text(tiny, tmp_path, variant):
    decoder = load(tiny(variant).folder).decoder
    rounded = rounded_plainly(decoder)
    result = tuned(decoder, rounded, tmp_path, devices=("cpu", "cpu"))
    assert divergence(decoder, result, UNSEEN) < 0.95 * divergence(decoder, rounded, UNSEEN)


def test_the_seed_decides_the_bytes(granite, tmp_path):
    decoder, rounded, expected = granite
    assert stored(tuned(decoder, rounded, tmp_path)) == expected != stored(rounded)
    assert stored(tuned(decoder, rounded, tmp_path, seed=1)) != expected  # nor is the other seed's work resumed


@pytest.mark.parametrize("moment", ["in a block", "between its rows and its samples"])
def test_a_killed_run_resumes_at_its_block_with_the_same_bytes(granite, tmp_path, monkeypatch, moment):
    decoder, rounded, expected = granite
    done, save = [], journal.write_archive

    def advance(amount):
        done.append(amount)
        if sum(done) > 4 and moment == "in a block":
            raise KeyboardInterrupt

    def dying_save(path, arrays):
        if sum(done) > 4 and path.stem == "samples":
            raise KeyboardInterrupt
        save(path, arrays)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(journal, "write_archive", dying_save)
        tuned(decoder, rounded, tmp_path, advance=advance)
    done.clear()
    assert stored(tuned(decoder, rounded, tmp_path, advance=done.append)) == expected
    assert done == [3] + [1] * 6


def test_a_block_that_gets_worse_keeps_its_weights_and_passes_on_their_outputs(granite, tmp_path, monkeypatch):
    decoder, rounded, _ = granite

    def with_first_rate(rate, folder):
        done = []

        def advance(amount):
            done.append(amount)
            monkeypatch.setattr(block, "_RATE", rate if sum(done) < 3 else 0.1)

        return tuned(decoder, rounded, tmp_path / folder, advance=advance)

    result = with_first_rate(100, "wild")
    assert min(weight.layer for weight in rounded if result[weight] is not rounded[weight]) == 1
    assert stored(result) == stored(with_first_rate(0, "still"))


@pytest.mark.parametrize("best", [0, 0.25])
def test_offsets_are_rounded_as_boldly_as_the_held_out_error_allows(best):
    tried = [0]
    block._round_offsets([SimpleNamespace(round_offsets=tried.append)], 2, lambda: 1 + abs(tried[-1] - 2 * best))
    assert tried[-1] == 2 * best
    assert max(tried) <= 1  # it stops once the error rises


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_out_of_memory_is_retried_in_smaller_pieces(granite, tmp_path, monkeypatch, error):
    decoder, rounded, _ = granite
    decoder, experts, done = replace(decoder, blocks=decoder.blocks[:1]), GroupedOps.experts, []

    def small_experts(self, x, *arguments):
        if x.requires_grad and len(x) > 128 and sum(done):
            raise error
        return experts(self, x, *arguments)

    monkeypatch.setattr(GroupedOps, "experts", small_experts)
    result = tuned(decoder, rounded, tmp_path, TEXT[:6], advance=done.append)
    assert divergence(decoder, result, UNSEEN) < 0.95 * divergence(decoder, rounded, UNSEEN)
    assert sum(done) == 3


def test_a_block_that_never_fits_is_refused(granite, tmp_path, monkeypatch):
    monkeypatch.setattr(PlacedMatrices, "allocate", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(SkerryError, match=r"out of memory on cpu.*--effort calibrated"):
        tuned(*granite[:2], tmp_path)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("name", ["samples.npz", "rows-0.npz"])
def test_a_damaged_journal_is_not_resumed(granite, tmp_path, name):
    decoder, rounded, _ = granite
    decoder = replace(decoder, blocks=decoder.blocks[:1])
    expected, done = stored(tuned(decoder, rounded, tmp_path)), []
    rot(tmp_path / name)
    assert stored(tuned(decoder, rounded, tmp_path, advance=done.append)) == expected
    assert done == [0, 1, 1, 1]


def test_weights_that_are_not_plain_stay_fixed(granite, tmp_path):
    decoder, rounded, _ = granite
    decoder, rounded = replace(decoder, blocks=decoder.blocks[:1]), dict(rounded)
    attention = decoder.blocks[0].attention
    key, value, output = attention.key.weight, attention.value.weight, attention.output.weight
    ordered = replace(rounded[key].format, column_groups=act_order(192, 192, 0))
    rounded[key] = replace(key, parts=(replace(rounded[key].parts[0], format=ordered),))
    rounded[value] = holding(value, F16, value.floats().astype(np.float16))
    result = tuned(decoder, rounded, tmp_path)
    assert [result[weight] is rounded[weight] for weight in (key, value, output)] == [True, True, False]


def test_tables_are_never_placed_on_a_device(tiny, tmp_path, monkeypatch):
    decoder, seen = load(tiny("qwen4-exp").folder).decoder, set()
    for name in ("allocate", "packed"):

        def noting(self, weight, method=getattr(PlacedMatrices, name)):  # noqa: B008
            if self.device.index:  # the host is plain "cpu"
                seen.add(weight.role)
            return method(self, weight)

        monkeypatch.setattr(PlacedMatrices, name, noting)
    tuned(decoder, rounded_plainly(decoder), tmp_path, devices=("cpu:1",), steps=1)
    assert {"expert", "norm"} <= seen
    assert {"embedding", "ngrams", "head"} <= {weight.role for weight in decoder.weights} - seen
