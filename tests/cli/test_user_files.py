"""Every text file that a user gives reads the same however it was saved, and is refused in the same words."""

import json
import random

import pytest

import skerry
from skerry.user_files import passages, read_text
from tests.api.tiny_chat import TEMPLATE
from tests.cli.support import GREEDY, answer, invoke, launch

TEXT = "Café au lait.\n\nA second line, with a space after it. \n"


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    return tmp_path


def calibrated(tiny, path, home):
    options = {"scheme": "Q4_0", "calibration_tokens": 64, "threads": 1, "progress": False, "force": True}
    skerry.quantize(tiny.folder, "~/out.gguf", calibration=path, **options)
    return (home / "out.gguf").read_bytes()


def evaluated(tiny, path, home):
    return json.loads(invoke("eval", tiny.folder, f"--text={path}", "--json", "--threads=1"))["perplexity"]


def templated(tiny, path, home):
    return invoke("run", tiny.folder, "Hi", f"--chat-template={path}", "--threads=1", *GREEDY)


def ruled(tiny, path, home):
    formats = json.loads(invoke("inspect", tiny.folder, f"--rules={path}", "--json"))["formats"]
    return [(each["role"], each["format"]) for each in formats]


READERS = [
    pytest.param(calibrated, TEXT, id="calibration"),
    pytest.param(evaluated, TEXT, id="eval"),
    pytest.param(templated, TEXT + TEMPLATE, id="template"),
    pytest.param(ruled, "# café\n- match: {role: expert}\n  format: Q8_0\n", id="rules"),
]


@pytest.mark.parametrize(("use", "text"), READERS)
def test_a_windows_file_under_the_home_folder_equals_a_clean_one(tiny, home, use, text):
    (home / "clean").write_text(text, "utf-8")
    (home / "mes données").write_text(text, "utf-8-sig", newline="\r\n")
    assert use(tiny, "~/mes données", home) == use(tiny, home / "clean", home)


@pytest.mark.parametrize(("use", "text"), READERS)
def test_other_encodings_and_bad_paths_are_refused(tiny, home, use, text):
    # Without a mark, ASCII in UTF-16 is also valid UTF-8.
    for content in (text.encode("cp1252"), text.replace("é", "e").encode("utf-16-le")):
        (home / "other").write_bytes(content)
        with pytest.raises(skerry.SkerryError, match=r"other.* not UTF-8 text"):
            use(tiny, home / "other", home)
    for path in (home, home / "absent", "~no-such-user/file"):
        with pytest.raises(skerry.SkerryError, match="Check the path"):
            use(tiny, path, home)


@pytest.mark.parametrize("option", ["model", "rules", "chat_template"])
@pytest.mark.parametrize("given", [3, b"bytes", "a\0b"])
def test_what_is_no_path_is_refused_by_its_option(tiny, option, given):
    with pytest.raises(skerry.SkerryError, match=f"^{option} must be a"):
        skerry.load(**{"model": tiny.folder, option: given})


def test_the_line_end_that_echo_adds_is_no_part_of_a_message(tiny, model):
    assert answer(model, "Hi") != answer(model, "Hi\n")
    done = launch("run", tiny.folder, "-", "--threads=1", *GREEDY, stdin=b"Hi\r\n")
    assert done.stdout.decode() == answer(model, "Hi") + "\n"


def test_a_text_may_reach_its_limit_and_not_pass_it(tmp_path):
    (tmp_path / "t").write_text(TEXT, "utf-8")
    assert read_text(tmp_path / "t", "the text", len(TEXT)) == TEXT
    with pytest.raises(skerry.SkerryError, match=f"limit of {len(TEXT) - 1} characters"):
        read_text(tmp_path / "t", "the text", len(TEXT) - 1)


def test_passages_lose_nothing_and_are_bounded():
    rng = random.Random(0)
    lines = ["x" * rng.choice([0, 3, 19, 20, 75]) + "\n" for _ in range(200)]
    *full, rest = passages(lines, 20)
    assert "".join([*full, rest]) == "".join(lines)
    assert all(20 <= len(passage) < 40 for passage in full)
