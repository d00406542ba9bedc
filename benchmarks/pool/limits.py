"""Running a command from a cold page cache, under a memory limit that counts the page cache too. For Linux."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Outcome:
    output: str
    failure: str | None
    seconds: float
    peak_bytes: int  # of the resident set
    read_bytes: int  # from the disk


@contextmanager
def control_group(limit: int) -> Iterator[Path]:
    """A new group inside this process's own, so that every limit on that one still holds. Raises OSError if refused."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in groups:
        own, setting, swap = f"memory{groups['memory']}", "memory.limit_in_bytes", "memory.swappiness"
    else:
        own, setting, swap = groups[""].lstrip("/"), "memory.max", "memory.swap.max"
    group = Path("/sys/fs/cgroup", own, f"skerry-benchmark-{os.getpid()}")
    group.mkdir()
    try:
        if not (group / setting).exists():
            raise OSError(f"{group.parent} does not delegate the memory controller")
        (group / setting).write_text(str(limit))
        if (group / swap).exists():
            (group / swap).write_text("0")
        yield group
    finally:
        group.rmdir()


def forget_cached(path: Path) -> None:
    """Pages that another process has mapped stay, so nothing else should be using the file."""
    with path.open("rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_cold(command: Sequence[object], files: Sequence[Path], group: Path | None) -> Outcome:
    for path in files:
        forget_cached(path)
    joining = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"] if group else []
    started = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        words = [str(word) for word in (*joining, *command)]
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as process:
            try:
                output = process.stdout.read().decode(errors="replace")
                _, status, usage = os.wait4(process.pid, 0)
            except BaseException:  # a group with a process in it cannot be removed
                process.kill()
                process.wait()
                raise
        errors.seek(0)
        said = errors.read().decode(errors="replace").strip()[-300:]
    code = os.waitstatus_to_exitcode(status)
    failure = None if not code else "it was killed, as for want of memory" if code == -9 else said or f"exit {code}"
    return Outcome(output, failure, time.perf_counter() - started, usage.ru_maxrss << 10, usage.ru_inblock << 9)
