"""Fuzzes the readers of tool calls and reasoning, in every format. Run from the repository's root:

    python -m fuzz.tool_calls FOLDER -max_total_time=60

An input is a byte for the format, a byte for the request and the chunking, and what the model wrote.
"""

import json
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["skerry.text.chat"]):
    from tests.chat.samples import TEMPLATES, parse, turn_of, written

TURNS = [
    [turn_of(source, prompt, **request) for prompt in ("", "<think>")]
    for source in TEMPLATES.values()
    for request in ({}, {"response_format": {"type": "json_object"}})
]
MARK = "☃"  # part of no marker and no name, so it must always come out


def check(data: bytes) -> None:
    if len(data) < 2:
        return
    turn, size = TURNS[data[0] % len(TURNS)][data[1] >> 7], 1 + data[1] % 16
    text = data[2:].decode(errors="ignore").replace("~", MARK)
    whole = parse(turn, text)
    assert parse(turn, *(text[at : at + size] for at in range(0, len(text), size))) == whole
    _, _, calls, broken = whole
    assert broken or all(isinstance(json.loads(arguments, parse_int=str), dict) for _, arguments in calls)
    if '"id"' not in text and '"type"' not in text:  # a model's own id for a call is not passed on
        assert str(whole).count(MARK) >= text.count(MARK)


if __name__ == "__main__":
    seeds = Path(sys.argv[1])
    seeds.mkdir(exist_ok=True)
    for at, name in enumerate(TEMPLATES):
        (seeds / name).write_bytes(bytes([2 * at, 2]) + written(name).encode())
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
