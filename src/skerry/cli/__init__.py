"""The command line: parse, call the API, print. Commands import what they need, so that `--help` is quick."""

import sys


def main() -> None:
    try:
        from skerry.cli.commands import run_command

        run_command()
    except KeyboardInterrupt:
        sys.exit(130)
