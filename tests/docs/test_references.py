"""What the manual points to exists, and what the command line offers is in the manual."""

import importlib
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import typer

from skerry.cli.commands import app
from tests.docs.pages import PAGES, Page
from tests.processes import ROOT


def links(page):
    return [token.attrs.get("href") or token.attrs["src"] for token in page.inline("link_open", "image")]


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in links(page):
        if not link.startswith("https://"):
            name, _, anchor = link.partition("#")
            target = page.path.parent / name if name else page.path
            assert target.exists(), link
            assert not anchor or anchor in Page(target).anchors, link


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_paths_that_a_page_names_exist(page):
    for code in page.inline("code_inline"):
        for path in re.findall(r"(?<![\w/])(?:src|tests|benchmarks|fuzz|scripts|\.ci)/[\w./]*", code.content):
            assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    assert {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")} <= set(links(Page(ROOT / "README.md")))


def test_every_option_is_in_the_manual():
    written = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", "".join(page.path.read_text("utf-8") for page in PAGES)))
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            spellings = {*option.opts, *option.secondary_opts}
            assert option.param_type_name == "argument" or spellings & written, f"skerry {name} {spellings}"


PROGRAMS = sorted([*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("fuzz/*.py")])


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_benchmark_and_fuzzer_still_imports(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "atheris", SimpleNamespace(instrument_imports=lambda include: nullcontext()))
    try:
        importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    except ModuleNotFoundError as error:
        if error.name not in ("triton", "resource"):  # which some systems lack
            raise
        pytest.skip(f"needs {error.name}")
