"""Writing text that came from a model or a file, without letting it drive the terminal."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def visible(text: str) -> str:
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def note(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def write_answer(text: str) -> None:
    """A file or a pipe gets exactly what the model wrote."""
    sys.stdout.write(visible(text.replace("\r", "")) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def write_reasoning(text: str) -> None:
    print(visible(text), end="", file=sys.stderr, flush=True)
