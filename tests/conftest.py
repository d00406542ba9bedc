import gc
import os
import random
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

# Tiny models gain nothing from a thread for each core in every worker. BLAS keeps two, so that a race can still show.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "2")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Tests never touch the user's cache. Set SKERRY_CACHE to keep compiled kernels from one run to the next.
    if "SKERRY_CACHE" not in os.environ:
        pytest_configure.cache = tempfile.TemporaryDirectory(prefix="skerry-tests-")
        os.environ["SKERRY_CACHE"] = pytest_configure.cache.name


def pytest_collection_finish():
    # Going through all that torch and transformers have imported would stop every thread at each full collection.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and sys.platform == "win32":
        pytest.skip("needs POSIX")


@pytest.fixture(autouse=True)
def repeatable_draws(monkeypatch):
    """Requests without a seed still differ from each other, but not from one run to the next."""
    monkeypatch.setattr("skerry.engine.sampler.os", SimpleNamespace(urandom=random.Random(0).randbytes))


@pytest.fixture(scope="session")
def llama_cpp():
    """A folder with llama.cpp's tools in bin/ and its source in src/."""
    if not os.environ.get("LLAMA_CPP_HOME"):
        pytest.skip("set LLAMA_CPP_HOME to compare with llama.cpp")
    return Path(os.environ["LLAMA_CPP_HOME"])
