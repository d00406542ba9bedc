"""What the processors can do, how many threads to run, and where."""

import contextlib
import ctypes
import math
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from skerry.machine.linux import control_groups, words_in

_LINUX_HWCAP, _LINUX_DOT_PRODUCTS = 16, 1 << 20  # AT_HWCAP and HWCAP_ASIMDDP
_WINDOWS_DOT_PRODUCTS = 43  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE


def has_arm_dot_products() -> bool:
    """For an Arm processor. LLVM does not look for them on every system, and older NumPy does not report them."""
    if sys.platform == "darwin":
        return True  # as all of Apple's have
    elif sys.platform == "win32":
        return bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(_WINDOWS_DOT_PRODUCTS))
    else:
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_LINUX_HWCAP)) & _LINUX_DOT_PRODUCTS)


def _cores(root: Path) -> int:
    if sys.platform == "linux":
        cpus = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}/topology" for cpu in os.sched_getaffinity(0)}
        return len({tuple(words_in(topology / "thread_siblings_list")) or cpu for cpu, topology in cpus.items()})
    import psutil  # slow to import, and blind to affinity

    return _apples_fast_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _apples_fast_cores() -> int:
    """0 elsewhere. The efficiency cores are several times slower, and every stage would wait for their last items."""
    cores = ctypes.c_int(0)
    if sys.platform == "darwin":
        size = ctypes.c_size_t(ctypes.sizeof(cores))
        name = b"hw.perflevel0.physicalcpu"
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(cores), ctypes.byref(size), None, ctypes.c_size_t(0))
    return cores.value


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores that the process may run on, or fewer under a container's CPU quota."""
    threads = _cores(root)
    for group in control_groups(root, "cpu"):
        quota = words_in(group / "cpu.max") or words_in(group / "cpu.cfs_quota_us") + words_in(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0].isdigit():
            threads = min(threads, math.ceil(int(quota[0]) / int(quota[1])))
    return threads


def thread_homes(threads: int, root: Path = Path("/")) -> list[frozenset[int]]:
    """For each thread, the processors of its memory node; nothing if all would share one, or off Linux.

    Neighbouring threads share a node, and each node gets threads in proportion to what the process may use of it.
    """
    if sys.platform != "linux":
        return []
    allowed, homes = os.sched_getaffinity(0), []
    for path in sorted(root.glob("sys/devices/system/node/node*/cpulist")):
        runs = [run.split("-") for word in words_in(path) for run in word.split(",")]
        cpus = frozenset(cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)) & allowed
        homes += [cpus] * len(cpus)
    homes = [homes[thread * len(homes) // threads] for thread in range(threads)] if homes else []
    return homes if len(set(homes)) > 1 else []


@contextlib.contextmanager
def confined_to(cpus: frozenset[int]) -> Iterator[None]:
    """Keeps the calling thread on one of `thread_homes`, unless the process has since lost those processors."""
    with contextlib.ExitStack() as afterwards:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                before = os.sched_getaffinity(0)
                os.sched_setaffinity(0, cpus)
                afterwards.callback(os.sched_setaffinity, 0, before)
        yield


def lock_that_survives_forks() -> threading.Lock:
    """A fork waits for it, or the child would inherit it held by a thread that it does not have. It is never freed."""
    lock = threading.Lock()
    if sys.platform != "win32":
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
