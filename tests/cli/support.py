"""Running the command line."""

import os

from typer.testing import CliRunner

from skerry.cli.commands import app
from tests.processes import python

GREEDY = ["--max-tokens", "12", "--temperature", "0"]


def launch(*arguments, stdin=b"", check=False, **options):
    """In a process of its own, with bytes in and out."""
    return python("-m", "skerry", *arguments, input=stdin, encoding=None, check=check, **options)


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout_bytes.decode().replace(os.linesep, "\n")


def answer(model, *messages):
    roles = ["user", "assistant"] * len(messages)
    chat = [{"role": role, "content": content} for role, content in zip(roles, messages, strict=False)]
    return model.chat(chat, max_tokens=12, temperature=0).text
