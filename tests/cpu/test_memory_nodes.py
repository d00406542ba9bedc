"""Two of this machine's processors stand in for two memory nodes."""

import os
import sys

import numpy as np
import pytest

from skerry.backends.cpu import packing
from skerry.backends.cpu.first_touch import touch_on_nodes
from skerry.backends.cpu.kernels.matmul import locate_weights
from skerry.backends.cpu.kernels.scheduling import Stage
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import best_instruction_set, compile_kernel
from skerry.machine import reserve
from skerry.ops import Linear
from tests.cpu.harness import Recorded
from tests.cpu.test_products import routed

CPUS = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs Linux and two processors")
ISA = best_instruction_set()


@pytest.fixture
def two_nodes(monkeypatch):
    def homes(threads):
        return [frozenset({CPUS[2 * thread // threads]}) for thread in range(threads)]

    monkeypatch.setattr("skerry.backends.cpu.team.thread_homes", homes)


def test_members_stay_at_home_and_the_leader_goes_free_again(two_nodes):
    team, seen = Team(ISA, 4), []
    team._lead = lambda *_: seen.append(os.sched_getaffinity(0))
    team.run(0, 0)
    for follower in team._followers:
        while len(os.sched_getaffinity(follower.native_id)) > 1:  # until its thread has begun
            os.sched_yield()
        seen.append(os.sched_getaffinity(follower.native_id))
    assert seen == [{CPUS[0]}, {CPUS[0]}, {CPUS[1]}, {CPUS[1]}]
    assert sorted(os.sched_getaffinity(0)) == CPUS


def test_a_page_is_touched_by_the_stretch_that_it_starts_in(two_nodes):
    page = os.sysconf("SC_PAGE_SIZE")
    memory = reserve(6 * page)
    memory[:], start = 1, memory.ctypes.data
    stretches = [
        [(start, start + page + 1), (start + 5 * page, start + 5 * page)],
        [(start + 2 * page + 1, start + 4 * page)],
    ]
    touch_on_nodes(ISA, Team(ISA, 4), stretches)
    assert np.flatnonzero(memory == 0).tolist() == [0, page, 3 * page]


def test_experts_give_the_same_bits_on_two_nodes(request, store, rng):
    x, logits = rng.standard_normal((9, 301)), rng.standard_normal((9, 7))
    expected = routed(ISA, store, np.random.default_rng(1), 7, 3)[0](x, logits)
    request.getfixturevalue("two_nodes")
    np.testing.assert_array_equal(routed(ISA, store, np.random.default_rng(1), 7, 3)[0](x, logits), expected)


def test_each_threads_share_of_a_fused_product_lies_on_its_node(two_nodes, monkeypatch, store, rng):
    touched = []
    monkeypatch.setattr(packing, "touch_on_nodes", lambda isa, team, stretches: touched.extend(stretches))
    linears = [Linear(store.floats(rng.standard_normal((rows, 32)))) for rows in (64, 256, 64)]
    run = Recorded(ISA, lambda ops, x: ops.linear(x, *linears)[0], [32])
    run(rng.standard_normal((500, 32)))  # several groups of tokens
    stage = dict(zip(Stage.names, run._program._stages[-1].tolist(), strict=True))
    items, locate = stage["items_per_count"] * run._step.tokens.group_count[0], compile_kernel(ISA, locate_weights)
    assert items > stage["items_per_count"]
    for item in range(items):
        address = locate(stage["arguments"], item, np.zeros(1, np.int64))
        nodes = [node for node, own in enumerate(touched) for start, stop in own if start <= address < stop]
        assert nodes == [2 * item // items]
