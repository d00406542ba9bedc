"""Loading again and again leaves nothing behind. benchmarks/scaling.py measures the bytes."""

import gc
import mmap
import sys
import threading
import weakref
from contextlib import suppress
from functools import partial
from unittest import mock

import psutil
import pytest

import skerry
from skerry import SkerryError
from skerry.api.inspection import inspect
from skerry.api.starting import persistence
from skerry.backends.cpu.packing import PackedWeights
from tests.api.tiny_chat import save_chat_model
from tests.models.variants.qwen4 import QWEN4

load = partial(skerry.load, threads=2)


def use(model):
    model.generate([1] * 70, max_tokens=2, logprobs=1)
    next(unfinished := model.stream([2], ignore_eos=True))
    return unfinished


def closed(folder, **options):
    """A closed model that is still referred to must hold nothing either."""
    with load(folder, **options) as model:
        return model, use(model)


def pooled(folder):
    model, stream = closed(folder, memory=inspect(folder, threads=2).memory_bytes - (2 << 20))
    assert model.placement.pool_bytes
    return model, stream


def dropped(folder):
    use(load(folder))


def dropped_with_a_pool(folder):
    use(load(folder, memory=inspect(folder, threads=2).memory_bytes - (2 << 20)))


def failed(folder):
    def refuse(*_):
        raise SkerryError("The file changed.")

    with mock.patch.object(PackedWeights, "load", refuse), suppress(SkerryError):
        load(folder)
        pytest.fail("it loaded")


@pytest.fixture
def held(monkeypatch, tmp_path):
    """Counts open files and mappings. The collector is off, since it may not run for a long time."""
    mappings, process = weakref.WeakSet(), psutil.Process()

    class Counted(mmap.mmap):
        def __init__(self, *_, **__):
            mappings.add(self)

    monkeypatch.setattr(mmap, "mmap", Counted)
    monkeypatch.setattr(persistence, "cache_folder", lambda: tmp_path)
    gc.collect()
    gc.disable()
    files = process.num_handles if sys.platform == "win32" else process.num_fds
    yield lambda: {"files": files(), "mappings": len(mappings)}
    gc.enable()


def assert_nothing_is_left(held, cycle, rounds):
    before, others = held(), set(threading.enumerate())  # those of transformers may end meanwhile
    for _ in range(3):  # and fills the caches of modules and kernels
        kept = cycle()
        assert (held(), set(threading.enumerate()) - others) == (before, set())
    del kept
    gc.collect()
    objects = len(gc.get_objects())
    for _ in range(rounds):
        cycle()
    gc.collect()
    assert (held(), set(threading.enumerate()) - others) == (before, set())
    assert len(gc.get_objects()) - objects < rounds


@pytest.mark.parametrize(
    ("cycle", "rounds"),
    [
        (closed, 50),
        (partial(closed, persist_cache="1MiB", kv="q8"), 8),
        (pooled, 8),
        (dropped, 8),
        (dropped_with_a_pool, 8),
        (failed, 8),
    ],
    ids=["closed", "persisting", "pooled", "dropped", "dropped with a pool", "failed"],
)
def test_loads_leave_no_threads_files_mappings_or_objects(tiny, held, cycle, rounds):
    assert_nothing_is_left(held, partial(cycle, tiny.folder), rounds)


@pytest.mark.parametrize("cycle", [closed, dropped])
def test_nor_do_recurrent_state_and_ngram_tables(tmp_path_factory, held, cycle):
    save_chat_model(folder := tmp_path_factory.mktemp("leaks"), architecture="qwen4_exp_text", **QWEN4)
    assert_nothing_is_left(held, partial(cycle, folder), 8)
