import itertools
import sys
from types import SimpleNamespace

from skerry import progress


def work(shown=True):
    with progress.progress_bar("Working on [red]", 10, shown) as advance:
        for _ in range(10):
            advance(1)


def test_a_log_gets_occasional_lines_with_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count(0, 3).__next__))
    work()
    lines = "Working on [red]\nWorking on [red]: 40%, 0:00:18 left\nWorking on [red]: 80%, 0:00:06 left\n"
    assert capsys.readouterr() == ("", lines)


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    work()
    out, err = capsys.readouterr()
    assert not out and "Working on [red]" in err and "100%" in err


def test_it_can_be_silent(capsys):
    work(shown=False)
    assert capsys.readouterr() == ("", "")
