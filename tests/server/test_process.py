"""`skerry serve` as a process."""

import itertools
import json
import signal
from contextlib import contextmanager

import httpx
import pytest

import skerry
from tests.processes import modules_after, started
from tests.server.harness import HI
from tests.waiting import PATIENCE

KEY = {"Authorization": "Bearer s3cret"}
STALLING = """
import threading, skerry.cli, skerry.server.limits as limits
from skerry.backends.cpu.executor import CpuExecutor
from skerry.cli import serving
serving.Limits = lambda queue: limits.Limits(idle_step=0.2, last_words=0)
CpuExecutor.run = lambda *_: threading.Event().wait()
skerry.cli.main()
"""
SLOW = """
import signal, time, skerry.cli
from skerry.backends.cpu.executor import CpuExecutor
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
run = CpuExecutor.run
CpuExecutor.run = lambda *given: (time.sleep(0.05), run(*given))[1]
skerry.cli.main()
"""


@contextmanager
def launched(program, folder, *options):
    arguments = [*program, "serve", folder, "--port", "0", "--threads", "1", *options]
    with started(*arguments, env={"SKERRY_API_KEY": "s3cret"}) as process:
        url = process.stderr.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, headers=KEY) as client:
            yield process, client


@pytest.mark.posix
def test_sigterm_lets_a_running_answer_finish_and_the_cache_persist(folder, model):
    stream = model.stream_chat(HI, max_tokens=300, temperature=0, ignore_eos=True)
    expected = stream.complete().text
    options = ["--chat-template", folder.parent / "template.jinja", "--temperature", "0", "--max-tokens", "300"]
    options += ["--persist-cache", "64MiB"]
    with launched(["-m", "skerry"], folder, *options) as (process, client):
        assert client.get("/v1/models", headers={"Authorization": ""}).status_code == 401
        body = {"messages": HI, "stream": True, "ignore_eos": True}
        with client.stream("POST", "/v1/chat/completions", json=body) as response:
            process.terminate()
            chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
        assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == expected
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == ("", 0)
    with skerry.load(folder, persist_cache="64MiB") as later:
        assert later.generate(stream.request.tokens, max_tokens=1).cached_tokens >= 256


@pytest.mark.posix
def test_a_second_ctrl_c_does_not_wait_for_a_running_answer(folder):
    with launched(["-c", SLOW], folder) as (process, client):
        body = {"prompt": "Hi", "stream": True, "max_tokens": 2000, "ignore_eos": True}
        with client.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            process.send_signal(signal.SIGINT)
            assert len(list(itertools.islice(lines, 10))) == 10  # the first lets it go on
            process.send_signal(signal.SIGINT)
            with pytest.raises(httpx.TransportError):
                list(lines)
        assert (process.communicate(timeout=PATIENCE)[1].strip(), process.returncode) == ("", 130)


def test_a_stalled_engine_ends_the_process_with_an_error(folder):
    with launched(["-c", STALLING], folder) as (process, client):
        assert client.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
        assert "Error: The engine stalled" in process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 1


def test_other_commands_do_not_import_the_servers_libraries():
    modules = modules_after("import skerry.cli.commands, skerry.cli.chat, skerry.api.loading")
    assert not {"starlette", "uvicorn", "pydantic", "prometheus_client"} & modules
