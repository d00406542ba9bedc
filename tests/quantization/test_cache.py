import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from skerry.errors import SkerryError
from skerry.quantization import cached_quantization, keeping
from tests.models.running import load
from tests.processes import python, started
from tests.quantization.models import copy_with_value

SCRIPT = """
import sys
from skerry.checkpoints import open_checkpoint
from skerry.models import build_model
from skerry.quantization import cached_quantization
print(cached_quantization(build_model(open_checkpoint(sys.argv[1])), "Q8_0"))
print(sorted({"gguf", "rich", "llvmlite", "filelock", "tokenizers"} & set(sys.modules)))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SKERRY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(source, scheme="Q8_0"):
    return cached_quantization(load(source), scheme, progress=False)


def test_two_processes_fill_it_once_and_a_hit_imports_little(dense):
    with started("-c", SCRIPT, dense) as first, started("-c", SCRIPT, dense) as second:
        outputs = [first.communicate(), second.communicate()]
    assert sum("Quantizing" in stderr for _, stderr in outputs) == 1
    assert {stdout.splitlines()[0] for stdout, _ in outputs} == {str(entry(dense))}
    hit = python("-c", SCRIPT, dense)
    assert (hit.stdout, hit.stderr) == (f"{entry(dense)}\n[]\n", "")


def test_each_scheme_has_one_entry_however_it_is_spelt(dense):
    first, other = entry(dense, "Q4_K_M"), entry(dense, "Q8_0")
    written = first.stat().st_mtime_ns
    assert entry(dense, "q4_k") == first != other
    assert first.stat().st_mtime_ns == written


@pytest.mark.posix
def test_a_change_to_any_input_supersedes_the_entry(dense, tmp_path, cache, monkeypatch):
    folder = shutil.copytree(dense, tmp_path / "model")
    seen = [entry(folder)]
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    seen.append(entry(folder))
    assert load(seen[-1]).decoder.head.norm.epsilon == 0.5
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    seen.append(entry(folder))
    before = (folder / "model.safetensors").stat()
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(bytes(2))
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.append(entry(folder))
    monkeypatch.setattr(keeping, "_CODE", ("quantization",))
    seen.append(entry(folder))
    assert len(set(seen)) == 5
    assert list(cache.rglob("*.gguf")) == seen[-1:]


def test_a_new_revision_from_the_hub_supersedes_the_old(dense, tmp_path, cache):
    snapshots = tmp_path / "models--org--Tiny-1B/snapshots"
    entries = [entry(shutil.copytree(dense, snapshots / revision)) for revision in ("0a1b", "2c3d")]
    assert list(cache.rglob("*.gguf")) == entries[1:]
    assert load(entries[1]).checkpoint.metadata["general.name"] == "Tiny-1B"


@pytest.mark.parametrize("damage", [lambda whole: whole[:-9], lambda whole: whole[:-9] + b"overwrite"])
def test_a_damaged_entry_is_rebuilt(dense, damage):
    whole = entry(dense).read_bytes()
    entry(dense).write_bytes(damage(whole))
    assert entry(dense).read_bytes() == whole


def test_a_model_that_is_stored_as_asked_is_used_as_it_is(mixture):
    assert entry(mixture, "BF16") == mixture
    assert entry(entry(mixture)) == entry(mixture) != mixture


def test_an_unwritable_cache_says_what_to_do(dense, cache):
    cache.touch()
    with pytest.raises(SkerryError, match="Set SKERRY_CACHE"):
        entry(dense)


def test_a_full_cache_says_what_to_do(dense, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(SkerryError, match=r"Set SKERRY_CACHE.*disk space"):
        entry(dense)


def test_a_damaged_model_is_not_blamed_on_the_cache(dense, tmp_path):
    with pytest.raises(SkerryError, match=r"^The tensor lm_head\.weight"):
        entry(copy_with_value(dense, tmp_path / "model", "lm_head.weight", np.nan))
