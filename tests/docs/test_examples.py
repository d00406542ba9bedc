"""Every page's commands and programs run. Those that need what a test cannot have are checked as far as they can be."""

import re
import runpy
import shlex
import sys
import tomllib
from argparse import ArgumentParser

import pytest
import typer

from skerry.cli.commands import app
from tests.docs.pages import PAGES
from tests.docs.workbench import Workbench
from tests.processes import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the manual's commands are for a POSIX shell")


def installs_what_exists(command):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = re.search(r'pip install (?:-e )?"?\.(?:\[([\w,]+)\])?"?(?: &&|$)', command)
    assert wanted, "Skerry is installed from its folder, since it is not on PyPI"
    assert set(filter(None, (wanted[1] or "").split(","))) <= project["optional-dependencies"].keys()


def skerry_parses(command):
    _, name, *arguments = shlex.split(command)
    typer.main.get_command(app).commands[name].make_context(name, arguments)


def ray_parses(command):
    _, name, *arguments = shlex.split(command)
    pytest.importorskip("ray.scripts.scripts").cli.commands[name].make_context(name, arguments)


class Parsed(BaseException):
    pass


def benchmark_parses(command):
    _, _, module, *arguments = shlex.split(command)

    def parse_and_stop(parser):
        assert not parser.parse_known_args(arguments)[1]
        raise Parsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(ArgumentParser, "parse_args", parse_and_stop)
        runpy.run_module(module, run_name="__main__")


def paths_exist(command):
    paths = re.findall(r"(?:scripts|tests|\.ci)/[\w./]*", command)
    assert paths
    assert all((ROOT / path).exists() for path in paths)


def shell_parses(command):
    assert shlex.split(command)


# The commands that do not run here, and what is checked in its place. .ci/run does run the README's installation.
NOT_RUN = {
    r"pip install": installs_what_exists,
    r"^skerry .*(--cluster|cuda|npu)": skerry_parses,  # these need other machines, or an accelerator
    r"^ray ": ray_parses,  # it would listen on the network
    r"^python -m benchmarks\.": benchmark_parses,  # these take minutes, and most need a peer
    r"scripts/test|pytest|\.ci/": paths_exist,  # the tests themselves
    r" claude$": shell_parses,  # someone else's program
}


def check_for(command):
    return next((check for pattern, check in NOT_RUN.items() if re.search(pattern, command)), None)


@pytest.mark.parametrize("page", [page for page in PAGES if page.commands or page.program], ids=str)
def test_the_commands_and_then_the_programs_run(page, tmp_path, stand_ins):
    with Workbench(page, tmp_path, stand_ins) as workbench:
        for command in page.commands:
            if not check_for(command):
                workbench.shell(command)
        workbench.python(page.program)


@pytest.mark.parametrize("command", sorted({each for page in PAGES for each in page.commands if check_for(each)}))
def test_a_command_that_cannot_run_here_is_well_formed(command):
    check_for(command)(command)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_no_example_escapes_by_having_no_language(page):
    for block in page.blocks(""):
        assert not re.search(r"^(skerry|python|import) ", block, re.MULTILINE), block
