"""What can be shown of macOS and Windows from any system. docs/systems.md says what has really run where."""

import ast
import ctypes
import mmap
import os
import re
import socket
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import skerry
from skerry import machine
from skerry.backends.cpu.executor import CpuExecutor
from skerry.cli.commands import run_command
from skerry.executor import Chunk
from skerry.server.address import listen
from tests.api.tiny_chat import save_chat_model
from tests.models.running import LIMITS, load
from tests.processes import python

LINUX_ONLY = {
    os: "sched_getaffinity sched_setaffinity posix_fadvise POSIX_FADV_WILLNEED POSIX_FADV_DONTNEED O_DIRECT",
    mmap: "MADV_HUGEPAGE MADV_NOHUGEPAGE",
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="imitates another system with Linux's C library")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("systems")
    save_chat_model(folder)
    return folder


def imitate(monkeypatch, platform, **native):
    """The machine package takes this for its system, and finds these functions in its libraries."""

    class Library(ctypes.CDLL):
        def __init__(self, name):
            super().__init__(None)
            vars(self).update(native)

    for module in (machine.files, machine.memory, machine.native, machine.processors):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(ctypes, "CDLL", Library)
    monkeypatch.setattr(machine.linux, "os", SimpleNamespace(fsdecode=lambda contents: ""))  # no /proc or /sys
    for module, names in LINUX_ONLY.items():
        for name in names.split():
            monkeypatch.delattr(module, name)


def sysctl(values):
    def by_name(name, value, *_):
        if name in values:
            value._obj.value = values[name]

    return by_name


def test_memory_and_cores_agree_with_psutil(tmp_path):
    """Under an empty root there is no container."""
    memory = psutil.virtual_memory()
    assert machine.memory_limit(tmp_path) == pytest.approx(memory.total, rel=0.01)
    assert 0 < machine.free_memory(tmp_path) < memory.total
    assert 1 <= machine.default_threads() <= psutil.cpu_count(logical=False)


@on_linux
@pytest.mark.parametrize(("values", "threads"), [({b"hw.perflevel0.physicalcpu": 6}, 6), ({}, 10)])
def test_a_mac_uses_its_performance_cores_or_else_all(monkeypatch, values, threads):
    imitate(monkeypatch, "darwin", sysctlbyname=sysctl(values))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 20 if logical else 10)
    assert machine.default_threads() == threads


@on_linux
@pytest.mark.parametrize(("unpromised", "free"), [(900, 700), (300, 300)])
def test_windows_counts_only_memory_that_it_can_still_promise(monkeypatch, unpromised, free):
    def fill(status):
        assert ctypes.sizeof(status) == status[0] == 64
        status[1:5] = 1000, 700, 1500, unpromised

    imitate(monkeypatch, "win32", GlobalMemoryStatusEx=fill)
    assert (machine.memory_limit(), machine.free_memory()) == (1000, free)


@on_linux
def test_a_model_is_quantized_pooled_and_cached_without_linuxs_calls(folder, tmp_path, monkeypatch):
    def results(file):
        skerry.quantize(folder, file, scheme="Q8_0", effort="fast", threads=1, progress=False)
        with closing(CpuExecutor(load(file).decoder, LIMITS, threads=2, pool_bytes=1)) as pooled:
            logits = pooled.run([Chunk(range(40), 0, [0], 40)]).copy()
        with skerry.load(file, threads=2, persist_cache="8MiB") as model:
            return logits, model.generate(list(range(70)), max_tokens=4, temperature=0).tokens

    expected = results(tmp_path / "linux.gguf")
    imitate(monkeypatch, "darwin", sysctlbyname=sysctl({}))
    monkeypatch.setattr("fcntl.F_NOCACHE", 48, raising=False)
    monkeypatch.setattr("skerry.backends.cpu.pool.pool.free_memory", lambda: 0)  # so that it bypasses the page cache
    np.testing.assert_equal(results(tmp_path / "mac.gguf"), expected)


def test_a_pipe_gets_utf_8_whatever_the_code_page(tmp_path):
    arguments = ["-m", "skerry", "inspect", tmp_path / "日本.gguf"]
    done = python(*arguments, env={"PYTHONIOENCODING": "cp1252", "PYTHONUTF8": 0}, encoding=None, check=False)
    assert "日本.gguf".encode() in done.stderr and b"\r" not in done.stderr


def test_arguments_are_not_expanded_on_windows(monkeypatch, capsys):
    monkeypatch.setattr("typer.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["skerry", "run", "model", "prompt", "$PATH"])
    with pytest.raises(SystemExit):
        run_command()
    assert "'$PATH' is one argument too many" in capsys.readouterr().err


def test_a_taken_port_is_reported_in_the_systems_own_words():
    with listen("127.0.0.1", 0, None) as first, socket.socket() as second:
        with pytest.raises(OSError) as refusal:
            second.bind(first.getsockname())
        with pytest.raises(skerry.SkerryError, match=re.escape(f": {refusal.value.strerror}. Give another --port")):
            listen(*first.getsockname(), None)


def test_no_text_file_is_left_to_the_systems_encoding():
    def is_unspecified(call):
        if "encoding=" in (source := ast.unparse(call)) or "'utf-8" in source:
            return False
        match call.func, call.args:
            case ast.Attribute(attr="read_text" | "write_text"), _:
                return True
            case ast.Attribute(attr="open"), [ast.Constant(str(mode)), *_]:
                return "b" not in mode
            case ast.Name("open"), _:
                return "b'" not in source
        return False

    calls = (
        (path, node)
        for path in Path(skerry.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
    )
    assert [f"{path.name}:{call.lineno}" for path, call in calls if is_unspecified(call)] == []
