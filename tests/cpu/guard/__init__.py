"""A pytest plugin that runs each test twice, with an inaccessible page just before, then just after, every buffer.

    python -m pytest -p tests.cpu.guard tests/cpu tests/cpu/guarded_cases.py

A kernel that reads or writes one byte too far ends the process, and the stack that is printed names the test and the
kernel. So does one that uses a freed array. Memory that nothing has written yet reads as NaN. Linux only.
"""

import gc

import pytest

from tests.cpu.guard import allocator, buffers


def pytest_configure(config):
    config.option.tbstyle = "short"  # a longer one prints arrays, guards and all
    allocator.serve_numpy()
    buffers.separate(pytest.MonkeyPatch())


@pytest.fixture(autouse=True, params=["before", "after"])
def guarded_side(request, monkeypatch):
    if request.param == "after":
        monkeypatch.setenv(allocator.AT_THE_END, "1")
    yield
    gc.collect(1)  # a process may have only so many mappings
