"""Run by test_limits.py, with a cap on address space and processor time. It imports no torch, which would not fit.

Each argument is a folder or a GGUF file that may be overwritten. Anything but a SkerryError ends the process.
"""

import contextlib
import io
import json
import sys
from functools import partial
from pathlib import Path

import skerry
from skerry.checkpoints import open_checkpoint, read_json
from skerry.cli import main
from skerry.models import build_model, check_config
from tests.processes import cap

LARGE = (2**32 - 1, 2**31 - 1, 2**24, 65536, 4096, 2048, 1024, 512, 256, 128, 64, 16)  # every limit is among them


def succeeds(action):
    try:
        action()
    except skerry.SkerryError as error:
        assert len(str(error)) < 2000
        assert "allocate" not in str(error), error  # the cap must not be what refuses it
        return False
    return True


def largest_that_works(numbers, check):
    """Raises each number in turn as far as `check` allows, and keeps it there."""
    for key in list(numbers):
        larger = (numbers | {key: value} for value in LARGE if value > numbers[key])
        numbers = next((each for each in larger if succeeds(partial(check, each))), numbers)
    return numbers


def whole_numbers(values):
    found = {key: value for key, value in values.items() if type(value) is int and not key.endswith("token_id")}
    return dict(sorted(found.items(), key=lambda item: item[0] == "num_hidden_layers"))  # the slowest comes last


def inspect(path):
    sys.argv[1:] = ["inspect", str(path), "--json", "--threads", "1"]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main()
    return json.loads(output.getvalue() or "null")


def run(path):
    with skerry.load(path, threads=1) as model:
        assert len(model.generate([1, 2, 3], max_tokens=2, temperature=0, ignore_eos=True).tokens) == 2


def stretch(path, numbers, write):
    """What no tensor backs, such as the context, may be as large as it likes, and the model must still run."""

    def build(numbers):
        write(numbers)
        build_model(open_checkpoint(path))

    stretched = largest_that_works(numbers, build)
    assert stretched != numbers
    write(stretched)
    assert inspect(path)["context"] > 0
    run(path)
    write(dict.fromkeys(numbers, 1024))
    assert not inspect(path) and not succeeds(partial(run, path))


def try_folder(folder):
    config = read_json(folder / "config.json")
    numbers = whole_numbers(config)
    stretch(folder, numbers, lambda changed: (folder / "config.json").write_text(json.dumps(config | changed)))
    # Before a download there are no tensors, so only the limits stand in the way.
    unlisted = config | dict.fromkeys(("layer_types", "mlp_layer_types", "linear_attn_config"))
    largest_that_works(numbers, lambda changed: check_config(unlisted | changed))


def try_gguf(path):
    content = path.read_bytes()

    def write(numbers):
        with path.open("r+b") as file:
            for key, value in numbers.items():
                entry = len(key).to_bytes(8, "little") + key.encode()
                file.seek(content.index(entry) + len(entry) + 4)
                file.write(value.to_bytes(4, "little"))

    stretch(path, whole_numbers(open_checkpoint(path).metadata), write)


def try_hostile(path):
    assert not inspect(path) and not succeeds(partial(run, path))


if __name__ == "__main__":
    seconds, action, *paths = sys.argv[1:]
    cap(AS=2 << 30, CPU=int(seconds))
    for path in map(Path, paths):
        print(path, flush=True)
        (try_hostile if action == "refuse" else try_folder if path.is_dir() else try_gguf)(path)
