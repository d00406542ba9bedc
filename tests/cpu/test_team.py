import gc
import itertools
import threading
import time

import numpy as np
import pytest

from skerry.backends.cpu.kernels.scheduling import Stage
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import best_instruction_set, compile_kernel, i64


def add_neighbour(k):
    """Each item reads what another wrote a stage earlier, so an item run twice, never or too soon shows."""
    arguments, item = k.pointer(i64), k.integer()
    count, before = arguments[0], arguments + 1
    after = before + 64 + 1
    after[item] += before[(item + count // 2) % count] * 3 + 1


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_every_item_runs_once_and_after_the_stage_before(isa, threads, rng):
    team, kernel = Team(isa, threads), compile_kernel(isa, add_neighbour)
    for _ in range(5):
        memory = np.zeros((2001, 65), np.int64)
        memory[:, 0] = rng.integers(0, 65, len(memory))
        expected = memory.copy()
        for before, after in itertools.pairwise(expected):
            after[1 : 1 + before[0]] += np.roll(before[1 : 1 + before[0]], -(before[0] // 2)) * 3 + 1
        stages = np.array(
            [Stage.pack(kernel=kernel.address, arguments=row, count=row, items_per_count=1) for row in memory]
        )
        team.run(stages.ctypes.data, len(stages) - 1)
        np.testing.assert_array_equal(memory, expected)
    team.close()


def test_an_idle_team_sleeps_and_a_dropped_one_ends():
    gc.collect()
    isa, before = best_instruction_set(), set(threading.enumerate())
    team = Team(isa, 3)
    followers = set(threading.enumerate()) - before
    team.run_kernel(compile_kernel(isa, add_neighbour), np.full(130, 64), 64)
    deadline = time.monotonic() + 60
    while any(follower.awake.is_set() for follower in followers) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [follower.awake.is_set() for follower in followers] == [False, False]
    del team
    assert not any(follower.is_alive() for follower in followers)
