"""Closing, exiting and forking while a model is at work. Each runs in a process of its own, as it may crash or hang."""

import pickle

import pytest

from skerry import SkerryError
from tests.processes import python
from tests.waiting import PATIENCE

PRELUDE = """
import os, signal, sys, threading, skerry
model = skerry.load(sys.argv[1], threads=2)
team = model._engine._executor.team

def during_next_step(action):
    run = team.run
    def interrupted(*arguments):
        team.run = run
        action()
        run(*arguments)
    team.run = interrupted

def hold_a_step_open(work):
    begun, release = threading.Event(), threading.Event()
    during_next_step(lambda: (begun.set(), release.wait()))
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    begun.wait()
    return thread, release

def report(work):
    try:
        work()
    except skerry.SkerryError as error:
        print(error, flush=True)
"""


def output_of(tiny, script):
    return python("-W", "ignore", "-c", PRELUDE + script, tiny.folder, timeout=PATIENCE).stdout


def test_a_signal_handler_may_close_the_model_within_a_step(tiny):
    script = "during_next_step(model.close); report(lambda: model.generate([1] * 99)); print(threading.active_count())"
    assert output_of(tiny, script) == "This model is closed. Load it again to use it.\n1\n"


def test_the_process_exits_while_a_daemon_thread_generates(tiny):
    script = """
def forever():
    while True:
        model.generate([1], max_tokens=99, ignore_eos=True)
hold_a_step_open(forever)[1].set()
print("leaving")
"""
    assert output_of(tiny, script) == "leaving\n"


def test_closing_a_stream_ends_its_reader_on_another_thread(tiny):
    script = """
stream = model.stream([1] * 99)
thread, release = hold_a_step_open(lambda: list(stream))
stream.request.accept = lambda logits: None  # as for a chunk in the middle of a prompt
stream.close()
release.set()
thread.join()
print("ended")
"""
    assert output_of(tiny, script) == "ended\n"


@pytest.mark.posix
@pytest.mark.parametrize(
    "parent",
    [
        "model.generate([1], max_tokens=1)",
        "hold_a_step_open(lambda: model.generate([1]))",
        "from skerry.backends.cpu.vector.compiler import _LLVM_LOCK as compiling\n"
        "compiling.acquire(); threading.Timer(0.3, compiling.release).start()",
    ],
    ids=["idle", "in a step", "compiling"],
)
def test_a_forked_child_is_told_to_load_the_model_itself_and_can(tiny, parent):
    script = f"""
import multiprocessing
{parent}

def child():
    signal.alarm({PATIENCE})
    with model:
        report(lambda: model.generate([1]))
    with skerry.load(sys.argv[1], threads=2) as own:
        print(len(own.generate([1], max_tokens=3, ignore_eos=True).tokens), flush=True)

process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
"""
    refusal, tokens = output_of(tiny, script).splitlines()
    assert "was forked" in refusal and tokens == "3"


def test_a_model_is_not_sent_to_another_process(model):
    with pytest.raises(SkerryError, match="Load it there"):
        pickle.dumps(model.generate)
