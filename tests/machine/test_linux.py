import sys
from functools import partial

import pytest

from skerry import machine
from skerry.api.placing import devices
from skerry.errors import SkerryError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A machine of 8 cores with two hardware threads each, and the given files."""
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))

    def write(files):
        siblings = {
            f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)
        }
        for name, text in (siblings | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return write


def test_threads_default_to_physical_cores(system):
    assert machine.default_threads(system({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"})) == 8


def test_the_tightest_group_binds_in_version_2(system):
    root = system(
        {
            "proc/self/cgroup": "0::/pod/container",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/container/cpu.max": "600000 100000",
            "sys/fs/cgroup/pod/memory.max": "max",
            "sys/fs/cgroup/pod/container/memory.max": "1000000",
        }
    )
    assert (machine.default_threads(root), machine.memory_limit(root)) == (3, 1000000)


def test_a_models_threads_and_budget_follow_the_container_even_if_more_is_asked_for(system, monkeypatch):
    limits = {"cpu.max": "200000 100000", "memory.max": "1000000", "memory.current": "200000"}
    root = system({"proc/self/cgroup": "0::/"} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()})
    for name in ("default_threads", "memory_limit", "free_memory"):
        monkeypatch.setattr(devices, name, partial(getattr(machine, name), root))
    usual, greedy = (devices.choose_devices("cpu", "auto", None, {}, memory) for memory in (None, 1 << 30))
    assert (usual.threads, usual.hardware().host.memory, greedy.hardware().host.memory) == (2, 760000, 1000000)


def test_version_1_inside_a_container_that_sees_only_its_own_group(system):
    root = system(
        {
            "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "2000000",
        }
    )
    assert (machine.default_threads(root), machine.memory_limit(root)) == (1, 2000000)


def test_an_impossible_reservation_is_a_clear_error():
    with pytest.raises(SkerryError, match="Cannot reserve"):
        machine.reserve(1 << 60)


def test_free_memory_is_what_the_system_has_available(system):
    assert machine.free_memory(system({"proc/meminfo": "MemFree: 5 kB\nMemAvailable: 700 kB"})) == 700 << 10


@pytest.mark.parametrize(
    ("group", "limit", "usage", "prefix"),
    [
        ("0::/", "memory.max", "memory.current", ""),
        ("4:memory:/", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_free_memory_in_a_container_counts_cached_files_but_not_shared_memory(system, group, limit, usage, prefix):
    folder = f"sys/fs/cgroup/{group.split(':')[1]}"
    root = system(
        {
            "proc/meminfo": "MemAvailable: 700000 kB",
            "proc/self/cgroup": group,
            f"{folder}/{limit}": "1000",
            f"{folder}/{usage}": "900",
            f"{folder}/memory.stat": f"file 600\nshmem 100\n{prefix}active_file 200\n{prefix}inactive_file 300",
        }
    )
    assert machine.free_memory(root) == 600


def test_threads_are_spread_over_memory_nodes_by_what_the_process_may_use(system, monkeypatch):
    lists = {"node0": "0-3,8-11", "node1": "4-6,7,12-15", "node2": ""}  # the last is memory alone
    root = system({f"sys/devices/system/node/{node}/cpulist": cpus for node, cpus in lists.items()})
    first, second = {0, 1, 2, 3, 8, 9, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}
    assert machine.thread_homes(4, root) == [first, first, second, second]
    assert machine.thread_homes(1, root) == []
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 4})
    assert machine.thread_homes(4, root) == [{0, 1, 2}] * 3 + [{4}]
    monkeypatch.setattr("os.sched_getaffinity", lambda _: first)
    assert machine.thread_homes(8, root) == []


def test_a_system_that_lists_no_nodes_leaves_threads_free(system):
    assert machine.thread_homes(8, system({})) == []
