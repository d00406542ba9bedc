"""Programs in a process of their own. Such a process may import this module, so it needs only the standard library."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
# For a cap on address space, of which each thread reserves some.
FEW_THREADS = dict.fromkeys(("OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS", "MALLOC_ARENA_MAX"), "1")


def environment(changes=()):
    """This process's, in which `tests` can be imported. A change to None removes a name."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    merged = os.environ | {"PYTHONPATH": path, "PYTHONUTF8": "1"} | dict(changes)
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(program, *arguments, env=(), check=True, encoding="utf-8", stdout=subprocess.PIPE, **options):
    """Runs it to its end. Other options are those of `subprocess.run`."""
    command, streams = [program, *map(str, arguments)], {"stdout": stdout, "stderr": subprocess.PIPE}
    done = subprocess.run(command, env=environment(env), encoding=encoding, **streams, **options)
    if check and done.returncode:
        raise AssertionError(f"{command} gave {done.returncode}\n{(done.stdout or '')[-3000:]}\n{done.stderr[-3000:]}")
    return done


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


@contextmanager
def started(*arguments, env=(), program=sys.executable, **options):
    """A process that runs no longer than the block. Its output goes to pipes, unless an option says otherwise."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options
    with subprocess.Popen([program, *map(str, arguments)], env=environment(env), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def modules_after(program, *arguments, **options):
    """The names of all that a program has imported by its end."""
    listing = f"import sys\n{program}\nprint(*sys.modules)"
    return set(python("-c", listing, *arguments, **options).stdout.splitlines()[-1].split())


def cap(**limits):
    """Sets limits on this process, as in `cap(CPU=60)` for RLIMIT_CPU."""
    import resource  # which Windows lacks

    for name, most in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))
