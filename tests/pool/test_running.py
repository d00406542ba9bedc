"""What the pool keeps, when it leaves native code, and how it ends."""

import gc
import os
import shutil
import signal
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest

from skerry import SkerryError
from skerry.backends.cpu.executor import CpuExecutor
from skerry.backends.cpu.pool.kernels import READY
from skerry.backends.cpu.pool.readers import Packer
from skerry.backends.cpu.pool.slots import Slots
from skerry.backends.cpu.team import Team
from skerry.executor import Chunk
from tests.models.running import LIMITS, PROMPT, load
from tests.pool.test_same_bits import least
from tests.processes import python

TOKEN = Chunk([7], 0, [0], 1)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("granite").folder, tmp_path / "model")


def smallest_pool(folder):
    decoder = load(folder).decoder
    return closing(CpuExecutor(decoder, LIMITS, threads=1, pool_bytes=least(decoder)))


def test_resident_experts_are_not_read_again_and_their_step_is_one_native_call(folder, monkeypatch):
    with closing(CpuExecutor(load(folder).decoder, LIMITS, threads=1, pool_bytes=1 << 30)) as executor:
        executor.run([TOKEN])
        read, calls, run = executor.pool.experts_read, [], Team.run
        monkeypatch.setattr(Team, "run", lambda *arguments: calls.append(1) or run(*arguments))
        executor.run([TOKEN])
        assert (len(calls), executor.pool.experts_read) == (1, read)
        assert 0 < read < len(executor.pool.slots.states)


def test_the_least_used_give_way_and_sizes_may_differ():
    slots = Slots(np.array([1, 1, 1, 1, 2, 1]) * 4096, 4 * 4096)
    first = slots.claim([0, 1, 2, 3], [])
    slots.states[:4], slots.usage[:4] = READY, [0.9, 0.1, 0.5, 0.2]
    assert slots.claim([5], [1])[5] is first[3]
    assert list(slots.claim([4, 3], [0])) == [4]
    assert (np.flatnonzero(slots.states).tolist(), slots.held) == ([0, 4, 5], 4 * 4096)


def test_what_the_pool_borrows_goes_back_as_pages_and_steps_use_it(folder):
    decoder = load(folder).decoder
    limits = replace(LIMITS, step_tokens=150, step_outputs=150, pages=10)
    with closing(CpuExecutor(decoder, limits, threads=1, pool_bytes=least(decoder), borrowing=True)) as executor:
        slots = executor.pool.slots
        executor.run([Chunk(PROMPT.tokens[:20], 0, [0], 1)])
        capacity = slots.capacity
        assert slots.held > least(decoder)
        executor.memory.write_page(3, executor.memory.read_page(0))
        assert slots.capacity == capacity - 3 * len(executor.memory.read_page(0))
        logits = executor.run([PROMPT]).copy()
        assert slots.held <= slots.capacity < least(decoder)
    with closing(CpuExecutor(decoder, limits, threads=1)) as executor:
        np.testing.assert_array_equal(logits, executor.run([PROMPT]))


def test_it_is_left_whole_at_exit_for_threads_that_are_still_at_work(folder):
    script = """
import atexit, sys
atexit.register(lambda: print(model.generate([2], max_tokens=3, ignore_eos=True).finish_reason))  # runs last
import skerry
from skerry.backends.cpu import executor
start = executor.CpuExecutor.__init__
executor.CpuExecutor.__init__ = lambda *arguments, **_: start(*arguments, pool_bytes=1)
model = skerry.load(sys.argv[1], threads=1)
model.generate([1], max_tokens=1)
"""
    done = python("-c", script, folder)
    assert done.stdout == "length\n", done.stderr


@pytest.mark.parametrize("size", [100, None])
def test_a_file_that_changes_is_an_error_each_time(folder, size):
    with smallest_pool(folder) as executor:
        executor.run([TOKEN])
        path = folder / "model.safetensors"
        os.truncate(path, size) if size else os.utime(path, ns=(1, 1))
        for _ in range(2):
            with pytest.raises(SkerryError, match=r"model\.safetensors changed while it was in use"):
                executor.run([PROMPT])


@pytest.mark.posix
def test_a_file_that_is_deleted_or_replaced_is_still_read_as_it_was(folder):
    with smallest_pool(folder) as executor:
        expected = executor.run([PROMPT]).copy()
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors").write_bytes(b"another")
        np.testing.assert_array_equal(executor.run([PROMPT]), expected)


@pytest.mark.posix
@pytest.mark.parametrize("pieces_before", [0, 4, 20])
def test_ctrl_c_during_a_read_spoils_nothing(folder, monkeypatch, pieces_before):
    with smallest_pool(folder) as executor:
        expected, pack, caught = executor.run([PROMPT]).copy(), Packer.pack, threading.Event()
        countdown = iter(range(pieces_before, -1000, -1))

        def stall(packer, piece):
            if next(countdown) == 0:
                while not caught.wait(0.05):  # a signal that comes just before a wait begins does not end it
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            pack(packer, piece)

        def interrupt_once(*_):
            if not caught.is_set():
                caught.set()
                raise KeyboardInterrupt

        previous = signal.signal(signal.SIGINT, interrupt_once)
        try:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Packer, "pack", stall)
                executor.run([PROMPT])
            np.testing.assert_array_equal(executor.run([PROMPT]), expected)
        finally:
            signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("closes", [True, False])
def test_no_thread_or_descriptor_outlives_it(folder, closes):
    def held():
        files = [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]
        return files, [thread for thread in threading.enumerate() if thread.name.startswith("skerry-reader")]

    executor = CpuExecutor(load(folder).decoder, LIMITS, threads=1, pool_bytes=1 << 30)
    executor.run([PROMPT])
    assert all(held())
    if closes:
        executor.close()
    else:
        del executor
        gc.collect()
    assert held() == ([], [])
