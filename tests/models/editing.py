"""Changed copies of a saved model, as a folder or as GGUF."""

import json

import gguf
import numpy as np
from safetensors.torch import load_file, save_file

ABSENT = ...


def edited(source, target, tensors=None, **config):
    """Copy a folder. `tensors` changes the dictionary of tensors in place, and an ABSENT key leaves the config."""
    merged = json.loads((source / "config.json").read_text()) | config
    (target / "config.json").write_text(
        json.dumps({key: value for key, value in merged.items() if value is not ABSENT})
    )
    stored = load_file(source / "model.safetensors")
    if tensors:
        tensors(stored)
    save_file({name: t.contiguous().clone() for name, t in stored.items()}, target / "model.safetensors")
    return target


def write_plain_gguf(path, metadata, tensors, alignment=None, **options):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"].value, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, entry in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, entry.value, entry.type, entry.sub_type)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def exported_tensors(model):
    tensors = model.gguf_extra_tensors()
    for weight in model.decoder.weights:
        tensors[weight.gguf_name] = model.gguf_weight(weight).floats()
    return tensors


def export(model, path, **layout):
    return write_plain_gguf(path, model.gguf_metadata(), exported_tensors(model), **layout)
