"""What this process may use of the machine. Every call that only some operating systems have is here."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

import numpy as np

from skerry.errors import SkerryError

DIRECT_ALIGNMENT = 4096  # the largest sector in use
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


def thread_homes(threads: int, root: Path = Path("/")) -> list[frozenset[int]]:
    """For each thread, the processors of its memory node; nothing if all would share one, or off Linux.

    Neighbouring threads share a node, and each node gets threads in proportion to what the process may use of it.
    """
    if sys.platform != "linux":
        return []
    allowed, homes = os.sched_getaffinity(0), []
    for path in sorted(root.glob("sys/devices/system/node/node*/cpulist")):
        runs = [run.split("-") for word in _words(path) for run in word.split(",")]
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


def _memory_limits(group: Path) -> list[int]:
    """Past `memory.high` a process is not killed, but slowed to a crawl."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    return [int(word) for name in names for word in _words(group / name) if word.isdigit()]


def memory_limit(root: Path = Path("/")) -> int | None:
    """Bytes of RAM that the process may use: the machine's, or a container's limit. None where the system won't say."""
    if sys.platform == "win32":
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    return min(limits + [limit for group in _control_groups(root, "memory") for limit in _memory_limits(group)])


def free_memory(root: Path = Path("/")) -> int:
    """Bytes of RAM that the process could still take without swapping. Cached files count as free."""
    system = _words(root / "proc/meminfo")
    if "MemAvailable:" in system:
        free = [int(system[system.index("MemAvailable:") + 1]) << 10]
    else:
        import psutil  # slow to import, and blind to containers

        free = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        used = _words(group / "memory.current") + _words(group / "memory.usage_in_bytes")
        words = _words(group / "memory.stat")
        counts = dict(zip(words[::2], words[1::2], strict=False))
        cached = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))
        free += [limit - max(sum(map(int, used)) - cached, 0) for limit in _memory_limits(group)]
    return max(min(free), 0)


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


def drop_code_pages(library: str) -> None:
    """Takes a loaded library's machine code out of the resident set, on Linux. What runs again is mapped again."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # it only saves memory
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                span, access, *_ = line.split()
                if access == b"r-xp" and library.encode() in line:
                    start, stop = (int(end, 16) for end in span.split(b"-"))
                    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def bypass_page_cache(file: int) -> None:
    """Where the system can. Reads must then start and end on multiples of DIRECT_ALIGNMENT, in file and memory."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # not every file system has direct reads
            if sys.platform == "darwin":
                fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
            else:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)


def read_at(file: FileIO, target: np.ndarray, offset: int) -> int:
    """How many bytes one read gave. Threads may share the file."""
    if sys.platform == "win32":  # which has no read that leaves the position alone
        with FileIO(file.name) as own:
            own.seek(offset)
            return own.readinto(target.data)
    return os.preadv(file.fileno(), [target.data], offset)


def yield_function() -> int:
    """The address of the native function that hands the processor to another thread."""
    library, name = ("kernel32", "SwitchToThread") if sys.platform == "win32" else (None, "sched_yield")
    return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0


def clock_function() -> int:
    """The address of C's `timespec_get`."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.cast(library["timespec_get"], ctypes.c_void_p).value or 0
