import functools
import gc
import itertools
import sys
import threading

import numpy as np
import pytest

from skerry.backends.cpu.kernels.scheduling import Stage
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import best_instruction_set, compile_kernel, i64
from tests.waiting import until


def add_neighbour(k):
    """Each item reads what another wrote a stage earlier, so an item run twice, never or too soon shows."""
    arguments, item = k.pointer(i64), k.integer()
    count, before = arguments[0], arguments + 1
    after = before + 64 + 1
    after[item] += before[(item + count // 2) % count] * 3 + 1


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 100])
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


def count_item(k):
    counts, item = k.pointer(i64), k.integer()
    with k.when((item % (1 << 22)).equals(0)):
        counts[item >> 22] += 1


def test_a_stage_may_have_tens_of_millions_of_items():
    isa, counts = best_instruction_set(), np.zeros(5, np.int64)
    Team(isa, 2).run_kernel(compile_kernel(isa, count_item), counts, (1 << 24) + 1)
    assert counts.tolist() == [1] * 5


def test_ctrl_c_at_any_point_of_a_run_leaves_the_team_whole():
    isa, counts = best_instruction_set(), np.zeros(1, np.int64)
    team, kernel = Team(isa, 2), compile_kernel(isa, count_item)

    def interrupt(point, events, *_):
        if next(events) == point:
            raise KeyboardInterrupt

    for point in itertools.count():
        await_sleep(team._followers)
        try:
            sys.setprofile(functools.partial(interrupt, point, itertools.count()))
            team.run(0, 0)
            sys.setprofile(None)
        except KeyboardInterrupt:
            team.run_kernel(kernel, counts, 2)
        else:
            break
    team.close()
    assert counts[0] == point > 3


def await_sleep(followers):
    until(lambda: all(follower.asleep for follower in followers), nap=0.001)


def test_an_idle_team_sleeps_and_a_dropped_one_ends():
    gc.collect()
    isa, before = best_instruction_set(), set(threading.enumerate())
    team = Team(isa, 3)
    followers = set(threading.enumerate()) - before
    while any(follower.asleep for follower in followers):
        team.run_kernel(compile_kernel(isa, add_neighbour), np.full(130, 64), 64)
    assert len(followers) == 2
    await_sleep(followers)
    del team
    assert not any(follower.is_alive() for follower in followers)
