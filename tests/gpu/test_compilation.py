"""Every kernel compiles to machine code, which the interpreter cannot show."""

import os
import re
from pathlib import Path

import pytest

from skerry.backends.triton import kernels
from tests.processes import python

SMALLEST_SHARED_MEMORY = 99 << 10  # what a program may have on the RTX 30 and 40 series


@pytest.mark.parametrize(("capability", "names"), [("80", ["Q4_K", "BF16"]), ("90", ["Q5_0", "IQ4_XS"])])
def test_every_kernel_compiles(capability, names):
    settings = {"TRITON_INTERPRET": 0, "TRITON_CACHE_DIR": Path(os.environ["SKERRY_CACHE"], "triton")}
    output = python("-m", "tests.gpu.compile_only", capability, *names, env=settings).stdout
    compiled = [line.split() for line in output.splitlines()]
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    assert {name for name, _, _ in compiled} == set(re.findall(r"^ +(_\w+)\[.*\]\(", source, re.MULTILINE))
    assert all(int(code) > 0 and int(shared) <= SMALLEST_SHARED_MEMORY for _, code, shared in compiled)
