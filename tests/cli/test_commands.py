import json
import os
import re
import shutil
import signal

import pytest

import skerry
from skerry.progress import visible
from tests.cli.support import GREEDY, answer, invoke, launch
from tests.processes import python, started
from tests.waiting import PATIENCE


def test_run_prints_only_the_answer(tiny, model):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    expected = model.chat(chat, max_tokens=12, temperature=0).text
    assert invoke("run", tiny.folder, "Hi", "--system", "Be brief", *GREEDY) == expected + "\n"
    expected = model.generate("Hi", max_tokens=9, seed=3, top_k=5).text
    assert invoke("run", tiny.folder, "Hi", "--raw", "--max-tokens", 9, "--seed", 3, "--top-k", 5) == expected + "\n"


def test_stdin_is_one_prompt_with_a_dash_and_a_turn_a_line_without(tiny, model):
    typed = "\ufeffCafé\r\n\r\nMore".encode()
    done = launch("run", tiny.folder, "-", *GREEDY, stdin=typed)
    assert done.stdout.decode() == answer(model, "Café\n\nMore") + "\n"
    assert b"tokens/s" in done.stderr
    first = answer(model, "Café")
    expected = f"{first}\n{answer(model, 'Café', first, 'More')}\n"
    assert launch("run", tiny.folder, *GREEDY, stdin=typed).stdout.decode() == expected


def test_help_imports_no_numpy_and_running_imports_no_torch(tiny, model):
    def imported(*arguments):
        done = launch(*arguments, env={"PYTHONPROFILEIMPORTTIME": 1}, check=True)
        return {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}

    assert imported("--help") & {"typer", "numpy"} == {"typer"}
    modules = imported("run", tiny.folder, "Hi", *GREEDY)
    assert modules & {"numpy", "torch", "transformers", "triton", "prompt_toolkit"} == {"numpy"}


def test_quantize_inspect_eval_and_bench(tiny, tmp_path):
    out, text = tmp_path / "[red]q.gguf", tmp_path / "text"
    text.write_text("The quick brown fox. " * 9)
    assert str(out) in invoke("quantize", tiny.folder, "-o", out, "--scheme", "Q8_0", "--calibration-tokens", "512")
    assert str(out) in invoke("inspect", out)
    assert json.loads(invoke("inspect", out, "--json"))["weights"][0]["format"] == "Q8_0"
    result = json.loads(invoke("eval", out, "--text", text, "--against", tiny.folder, "--json"))
    assert 0 < result["kl_divergence"] < 0.01
    assert f"{result['kl_divergence']:.6f}" in invoke("eval", out, "--text", text, "--against", tiny.folder)
    in_turn = invoke("eval", out, "--text", text, "--against", tiny.folder, "--memory", "1GiB", "--json")
    assert json.loads(in_turn) == result
    shape = ["--prompt", 16, "--generate", 4, "--depth", "0,70", "--batch", "1,3", "--repeats", 2]
    timings = json.loads(invoke("bench", out, *shape, "--json"))["timings"]
    assert [(timing["depth"], timing["batch"]) for timing in timings] == [(0, 1), (0, 1), (0, 3), (70, 1), (70, 3)]
    assert len(invoke("bench", out, *shape).splitlines()) == 6
    assert invoke("--version") == f"skerry {skerry.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["run", "./[red]\x1b[2J.gguf", "Hi"], b"", r"[red]\x1b[2J.gguf"),
        (["run", "MODEL", "Hi", "--top-p", "2"], b"", "top_p"),
        (["run", "MODEL", "-"], b"caf\xe9", "UTF-8"),
        (["run", "MODEL", "-"], b"", "empty"),
        (["run", "MODEL", "-", "--raw"], b"x" * 600, "600 tokens"),
        (["eval", "MODEL", "--text", "absent.txt"], b"", "absent.txt"),
        (["bench", "MODEL", "--batch", "1,x"], b"", "--batch"),
        (["run", "MODEL", "Hi", "there"], b"", "quotes"),
    ],
    ids=range(8),
)
def test_a_mistake_gets_one_message(tiny, arguments, stdin, message):
    done = launch(*[tiny.folder if argument == "MODEL" else argument for argument in arguments], stdin=stdin)
    assert (done.returncode, done.stdout) == (1, b"")
    assert len(done.stderr.splitlines()) == 1 and message in done.stderr.decode()


def test_control_characters_cannot_reach_a_terminal():
    assert visible("a\x1b[2J\x9b\x07é\n\t") == "a\\x1b[2J\\x9b\\x07é\n\t"


@pytest.mark.posix
def test_a_closed_pipe_is_quiet(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    for arguments in (("run", tiny.folder, "Hi", *GREEDY), ("inspect", tiny.folder)):
        assert launch(*arguments, stdout=writer).stderr == b""
    os.close(writer)


@pytest.mark.posix
def test_ctrl_c_exits_with_130(tiny):
    with started("-m", "skerry", "bench", tiny.folder, "--prompt", 400, "--repeats", 10**5) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == ("", 130)


@pytest.mark.parametrize("leave", [b"\x04", b"/exit\r"])
def test_interactive_chat_outlives_ctrl_c_and_errors_and_can_be_cleared(tiny, model, leave):
    pty = pytest.importorskip("pty")
    keyboard, terminal = pty.openpty()
    settings, streams = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": 1}, {"stdin": terminal, "stderr": terminal}
    with started("-m", "skerry", "run", tiny.folder, *GREEDY, env=settings, encoding=None, **streams) as process:
        os.close(terminal)
        try:
            typed = (
                b"Hi\r",
                b"dropped\x03",
                b"x" * 600 + b"\r",
                b"More\r",
                b"/help\r",
                b"/quit\r",
                b"/clear\r",
                b"Hi\r",
                leave,
            )
            screen = b""
            for keys in typed:
                shown = b""
                while b"\x1b[?2004h" not in shown:  # a new prompt turns on bracketed paste
                    shown += os.read(keyboard, 4096)
                screen += shown
                os.write(keyboard, keys)
            output = process.communicate(timeout=PATIENCE)[0].decode()
        finally:
            os.close(keyboard)
    first = answer(model, "Hi")
    assert (process.returncode, output) == (0, f"{first}\n{answer(model, 'Hi', first, 'More')}\n{first}\n")
    assert b"512 tokens. /clear" in screen and screen.count(b"/exit or Ctrl-D") == 3
    assert b"no command /quit" in screen


@pytest.mark.posix
@pytest.mark.parametrize("waiting", [b"", b"text"])
def test_unread_stdin_is_noted_and_never_waited_for(tiny, waiting):
    reader, writer = os.pipe()
    os.write(writer, waiting)
    done = python("-m", "skerry", "run", tiny.folder, "Hi", *GREEDY, stdin=reader, timeout=PATIENCE)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        assert ("not read" in done.stderr, pipe.read()) == (bool(waiting), waiting)


def test_mistakes_are_found_before_quantizing(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.quantization.cached_quantization", lambda *_: pytest.fail("quantized first"))
    bare, text = shutil.copytree(tiny.folder, tmp_path / "bare"), tmp_path / "text"
    (bare / "chat_template.jinja").unlink()
    text.write_bytes(b"caf\xe9")
    for message, *arguments in (
        ("no chat template", "run", bare, "Hi"),
        ("no chat template", "run", bare),
        ("top_p", "run", tiny.folder, "Hi", "--top-p", 2),
        ("600 tokens", "run", bare, "x" * 600, "--raw"),
        ("nope.gguf", "eval", bare, "--text", text, "--against", "./nope.gguf"),
        ("--window", "eval", bare, "--text", text, "--window", 600),
        ("UTF-8", "eval", bare, "--text", text),
        ("context of 601", "bench", bare, "--prompt", 600),
    ):
        with pytest.raises(skerry.SkerryError, match=message):
            invoke(*arguments, "--scheme", "Q8_0")


def test_help_is_plain_and_groups_the_shared_options():
    shown = {name: invoke(name, "--help") for name in ("run", "serve", "quantize", "inspect", "eval", "bench", "cache")}
    assert "[OPTIONS] MODEL [PROMPT]\n" in shown["run"] and "[OPTIONS] MODEL...\n" in shown["eval"]
    assert not any(re.search(r"[{}]|<(str|int|float|list)", text) for text in shown.values())
    assert shown["run"].partition("Sampling:\n  --max-tokens")[2] == shown["serve"].partition("--max-tokens")[2] != ""


def test_eval_reads_stdin_and_a_prompt_may_start_with_a_dash(tiny, model, tmp_path):
    (tmp_path / "text").write_text(text := "The quick brown fox. " * 9)
    piped = launch("eval", tiny.folder, "--text", "-", "--json", stdin=text.encode()).stdout
    assert json.loads(piped) == json.loads(invoke("eval", tiny.folder, "--text", tmp_path / "text", "--json"))
    assert invoke("run", tiny.folder, *GREEDY, "--", "- item") == answer(model, "- item") + "\n"


@pytest.mark.parametrize("option", ["--memory", "--prefix-cache", "--persist-cache"])
def test_a_size_that_has_lost_its_unit_is_refused(option):
    with pytest.raises(skerry.SkerryError, match="16 would be that many bytes"):
        invoke("run", "./absent.gguf", "Hi", option, "16")
