"""The checkpoints that make_fixtures.py wrote, and edited copies of them."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file

from skerry.checkpoints import open_checkpoint
from skerry.layouts import plain_tensors
from skerry.weights.parts import all_floats
from tests.layouts.make_fixtures import FIXTURES


def weights(folder):
    return {name: all_floats(part) for name, part in plain_tensors(open_checkpoint(folder)).items()}


def config_of(fixture):
    return json.loads((FIXTURES / fixture / "config.json").read_text())


def edited(folder: Path, fixture, changes=(), **settings):
    """`changes` maps the end of a tensor's name to a function that gives its replacement, or None to remove it."""
    config, tensors = config_of(fixture), load_file(FIXTURES / fixture / "model.safetensors")
    config["quantization_config"] |= settings
    for suffix, change in dict(changes).items():
        tensors |= {name: change(tensor) for name, tensor in tensors.items() if name.endswith(suffix)}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t.contiguous() for name, t in tensors.items() if t is not None}, folder / "model.safetensors")
    return folder
