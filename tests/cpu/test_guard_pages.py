"""Runs a sample of the tests between guard pages, in another process, since a fault ends it. See `tests.cpu.guard`."""

import signal
import sys

import pytest

from skerry.backends.cpu.vector import runnable
from tests.processes import ROOT, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the guards use Linux's calls")

OVERRUNS = """
import os, sys
import numpy as np, pytest
from skerry.backends.cpu.descriptor import RowSet, counter
from skerry.backends.cpu.kernels.scheduling import Workspace
from skerry.backends.cpu.program import Arguments, Buffer, Call, Program
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import Record, best_instruction_set, compile_kernel, i64, integer, strided, u8
from tests.cpu.guard import allocator, buffers

class Peek(Record):
    data = strided(u8)
    offset = integer()

def peek(k, place):
    stage, _, space = Peek(k.pointer()), k.integer(), Workspace(k)
    start = k.scratch(u8, 100) if place == "stack" else space.take(u8, 100) if place == "workspace" else None
    stage.write(offset=(start or stage.data[k.constant(i64, 1)])[stage.offset].to(i64))

def read(place, offset):
    os.environ.update({allocator.AT_THE_END: "1"} if offset > 0 else {})
    data = Buffer(RowSet(3, 0), 100) if place == "row" else np.zeros(100, np.uint8)
    data = data.ctypes.data if place == "freed" else data
    isa, arguments = best_instruction_set(), Arguments(Peek, data=data, offset=offset)
    Program([Call(compile_kernel(isa, peek, place), arguments, counter(1))]).run(Team(isa, 1), 1)

allocator.serve_numpy()
buffers.separate(pytest.MonkeyPatch())
for place in ("array", "row", "stack", "workspace", "freed"):
    for offset in (-1, 0, 99, 100):
        if not os.fork():
            read(place, offset)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def run(*arguments):
    return python("-X", "faulthandler", *arguments, cwd=ROOT, env={"SKERRY_TEST_SEEDS": "2:3"}, check=False)


def test_one_byte_too_far_is_caught_and_the_kernel_is_named(tmp_path):
    (tmp_path / "overruns.py").write_text(OVERRUNS)
    done, fault = run(tmp_path / "overruns.py"), -signal.SIGSEGV
    assert list(map(int, done.stdout.split())) == [fault, 0, 0, fault] * 4 + [fault] * 4, done.stderr
    assert done.stderr.count("in kernel peek") == 12


@pytest.mark.parametrize(
    ("file", "keywords"),
    [
        ("test_random_shapes.py", "not (feedforward or experts)"),  # whose kernels the others and the models run
        ("guarded_cases.py", f"{runnable()[-1].name} and (sampling or Q4_K or W3A16 or kimi-linear] or qwen4-moe)"),
    ],
    ids=["operations", "sampler, quantizer and models"],
)
def test_no_kernel_leaves_its_buffers(file, keywords):
    done = run("-m", "pytest", "-v", "-p", "tests.cpu.guard", f"tests/cpu/{file}", "-k", keywords)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:3000]
