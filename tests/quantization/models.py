"""Altering and reading the files that these tests quantize and write."""

import shutil

import gguf
import numpy as np

from skerry.checkpoints import open_checkpoint


def copy_with_value(folder, copy, name, value):
    """Copy a bfloat16 model, and set the last value of one tensor."""
    shutil.copytree(folder, copy)
    tensor = open_checkpoint(copy).tensors[name]
    with tensor.path.open("r+b") as file:
        file.seek(tensor.offset + tensor.nbytes - 2)
        file.write(np.array(value, "bfloat16").tobytes())
    return copy


def tensors_in(path):
    return {each.name: (each.tensor_type.name, each.data.tobytes()) for each in gguf.GGUFReader(path).tensors}
