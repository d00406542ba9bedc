"""Whole processes against a cache folder that is damaged, read-only, full or being cleared."""

import ctypes
import os
import shlex
import shutil
import sys
from types import SimpleNamespace

import pytest

import skerry
from tests.cli.support import GREEDY, invoke
from tests.damage import cut_short, flip_a_bit, rot, swap_kind
from tests.processes import cap, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits processes in Linux's ways")

PROMPT = "A prompt that is long enough to fill one page of the prefix cache, and a little more."
KILLED_WHILE_WRITING = """
import os, signal, sys
from skerry.checkpoints import atomic
from skerry.cli import main
atomic._flush = lambda path: os.kill(os.getpid(), signal.SIGKILL)
main()
"""


def arguments(tiny, scheme):
    return ["run", tiny.folder, PROMPT, *GREEDY, "--threads=1", "--persist-cache=8MiB", f"--scheme={scheme}"]


def run(tiny, cache, scheme="Q8_0", limit=None):
    # Under a limit on the size of files, Python would leave its own cached bytecode cut short.
    settings = {"SKERRY_CACHE": cache, "PYTHONDONTWRITEBYTECODE": 1}
    return python("-m", "skerry", *arguments(tiny, scheme), env=settings, preexec_fn=limit, check=False)


def obey_permissions():
    """Root does not, unless it gives up CAP_DAC_OVERRIDE."""
    if os.geteuid() == 0 and ctypes.CDLL(None).prctl(24, 1):  # PR_CAPBSET_DROP
        raise PermissionError


def fill_the_disk():
    cap(FSIZE=200)


def contents(cache):
    return {path.relative_to(cache): path.read_bytes() for path in cache.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    cache = tmp_path_factory.mktemp("filled")
    done = run(tiny, cache)
    assert {"kernels", "models", "prefixes"} <= {path.name for path in cache.iterdir()}, done.stderr
    return SimpleNamespace(cache=cache, answer=done.stdout)


@pytest.fixture
def cache(first, tmp_path, monkeypatch):
    monkeypatch.setenv("SKERRY_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(first.cache, tmp_path / "cache")


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, swap_kind])
def test_damaged_entries_are_made_again(tiny, first, cache, damage):
    (model,), kernel = cache.glob("models/*/*.gguf"), min(cache.glob("kernels/*"), key=lambda path: path.stat().st_size)
    whole = {path: path.read_bytes() for path in (model, kernel)}
    for path in whole:
        damage(path)
    assert run(tiny, cache).stdout == first.answer
    assert {path: path.read_bytes() for path in whole} == whole


def test_a_header_that_the_disk_has_spoilt_is_blamed_on_the_cache(tiny, cache):
    (model,) = cache.glob("models/*/*.gguf")
    rot(model, at=0)
    with pytest.raises(skerry.SkerryError, match="in the cache is gone or damaged") as caught:
        skerry.load(tiny.folder, scheme="Q8_0", threads=1)
    invoke(*shlex.split(str(caught.value).split("`")[1])[1:])
    skerry.load(tiny.folder, scheme="Q8_0", threads=1).close()


def test_a_file_in_place_of_an_entry_goes_and_one_in_place_of_a_kind_is_named(tiny, cache):
    (entry,) = (cache / "models").iterdir()
    swap_kind(entry)
    skerry.load(tiny.folder, scheme="Q8_0", threads=1).close()
    swap_kind(cache / "models")
    with pytest.raises(skerry.SkerryError, match=r"Set SKERRY_CACHE.*models"):
        skerry.load(tiny.folder, scheme="Q8_0", threads=1)
    assert (cache / "models").read_text() == "in the way"  # it may be the user's


@pytest.mark.parametrize("limit", [obey_permissions, fill_the_disk], ids=["read-only", "full"])
def test_a_cache_that_takes_nothing_serves_what_it_has_and_says_what_to_do(tiny, first, cache, limit):
    for path in (min(cache.glob("kernels/*"), key=lambda path: path.stat().st_size), *cache.glob("prefixes/*")):
        path.unlink()
    if limit is obey_permissions:
        for path in (cache, *cache.rglob("*")):
            path.chmod(path.stat().st_mode & 0o555)
    before = contents(cache)
    assert run(tiny, cache, limit=limit).stdout == first.answer
    refused = run(tiny, cache, "F16", limit)
    assert refused.returncode == 1 and "Set SKERRY_CACHE" in refused.stderr and "Traceback" not in refused.stderr
    assert contents(cache) == before


def test_what_a_killed_process_leaves_is_not_used_and_does_not_stay(tiny, first, cache):
    invoke("cache", "--clear", "models")
    killed = python("-c", KILLED_WHILE_WRITING, *arguments(tiny, "Q8_0"), check=False)
    assert killed.returncode == -9 and list(cache.glob("models/*/*.partial"))
    assert run(tiny, cache).stdout == first.answer
    assert sorted(path.suffix or path.name for path in cache.glob("models/*/*")) == [".gguf", "stamp"]
    kernel = next(cache.glob("kernels/*"))
    kernel.rename(f"{kernel}.0123abcd.partial")
    invoke("cache", "--clear", "all")
    assert not contents(cache)


def test_a_loaded_model_outlives_clearing(tiny, cache):
    with skerry.load(tiny.folder, scheme="Q8_0", persist_cache="8MiB", threads=1) as model:
        expected = model.generate(PROMPT, max_tokens=4, temperature=0, reuse_prefix=False).tokens
        invoke("cache", "--clear", "all")
        assert not contents(cache)
        assert model.generate(PROMPT, max_tokens=4, temperature=0).tokens == expected
