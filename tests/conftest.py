import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Tests never touch the user's cache. Set SKERRY_CACHE to keep compiled kernels from one run to the next.
    if "SKERRY_CACHE" not in os.environ:
        pytest_configure.cache = tempfile.TemporaryDirectory(prefix="skerry-tests-")
        os.environ["SKERRY_CACHE"] = pytest_configure.cache.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and sys.platform == "win32":
        pytest.skip("needs POSIX")


@pytest.fixture(scope="session")
def llama_cpp():
    """A folder with llama.cpp's tools in bin/ and its source in src/."""
    if not os.environ.get("LLAMA_CPP_HOME"):
        pytest.skip("set LLAMA_CPP_HOME to compare with llama.cpp")
    return Path(os.environ["LLAMA_CPP_HOME"])
