"""The table of commands, and what becomes of their errors."""

import io
import sys
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

import skerry
from skerry.cli.housekeeping import cache
from skerry.cli.measuring import bench, evaluate, inspect
from skerry.cli.quantizing import quantize
from skerry.cli.running import run
from skerry.cli.serving import serve
from skerry.progress import note

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


class _Command(TyperCommand):
    """Plain help, without Typer's braces and Python types, and with the shared options under headings."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [piece.replace("{", "").replace("}", "").upper() for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            name, meaning = parameter.get_help_record(ctx) or ("", "")
            if parameter.param_type_name == "argument":
                sections["Arguments"].append((parameter.metavar or name, meaning))
            else:
                heading = getattr(parameter, "rich_help_panel", None) or "Options"
                sections.setdefault(heading, []).append((name, meaning))
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def run_command() -> None:
    """Typer itself turns Ctrl-C into status 130, and a closed pipe into a quiet exit."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows would give a file or a pipe its code page, and CRLF
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace", newline="\n")
    try:
        app(prog_name="skerry", windows_expand_args=False)  # or a prompt's *, ~ and $NAME would be replaced
    except (skerry.SkerryError, OSError) as error:
        note(f"Error: {error}")
        sys.exit(1)
    except MemoryError:
        note("Error: Out of memory. Ask for a smaller --scheme or --context.")
        sys.exit(1)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"skerry {skerry.__version__}")
        raise typer.Exit


@app.callback()
def _skerry(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Quantize mixture-of-experts language models and run them on the machine you have."""


app.command(cls=_Command, context_settings={"allow_extra_args": True})(run)
app.command(cls=_Command)(serve)
app.command(cls=_Command)(quantize)
app.command(cls=_Command)(inspect)
app.command("eval", cls=_Command)(evaluate)
app.command(cls=_Command)(bench)
app.command(cls=_Command)(cache)
