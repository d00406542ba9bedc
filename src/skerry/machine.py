"""What this process may use of the machine. Every call that only some operating systems have is here."""

import ctypes
import math
import mmap
import os
import sys
from pathlib import Path

import numpy as np

from skerry.errors import SkerryError

_HUGE_PAGE = 2 << 20
_LINUX_MAP_NORESERVE = 0x4000  # Python names it only from 3.13


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _control_groups(root: Path, controller: str) -> list[Path]:
    """The process's control groups, versions 2 and 1, with their ancestors, whose limits also bind it."""
    folders = []
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / path for path in (inner, *inner.parents)]
    return folders


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores that the process may run on, or fewer under a container's CPU quota."""
    cpus = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    topology = root / "sys/devices/system/cpu"
    threads = len({tuple(_words(topology / f"cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in cpus})
    for group in _control_groups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            threads = min(threads, math.ceil(int(quota[0]) / int(quota[1])))
    return threads


def memory_limit(root: Path = Path("/")) -> int | None:
    """Bytes of RAM that the process may use: the machine's, or a container's limit. None where the system won't say."""
    if sys.platform == "win32":
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        words = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def reserve(size: int, huge_pages: bool = False) -> np.ndarray:
    """Zeroed, page-aligned bytes that cost no memory until they are touched."""
    slack = _HUGE_PAGE if huge_pages else mmap.PAGESIZE
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size + slack)
        else:
            lazy = _LINUX_MAP_NORESERVE if sys.platform == "linux" else 0
            memory = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | lazy)
    except (OSError, OverflowError) as error:
        raise SkerryError(
            f"Cannot reserve {size / 2**30:.1f} GiB of memory ({error}). Try a smaller --context."
        ) from None
    if sys.platform == "linux" and Path("/sys/kernel/mm/transparent_hugepage").exists():
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % slack
    return whole[start : start + size]


def yield_function() -> int:
    """The address of the native function that hands the processor to another thread."""
    library, name = ("kernel32", "SwitchToThread") if sys.platform == "win32" else (None, "sched_yield")
    return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
