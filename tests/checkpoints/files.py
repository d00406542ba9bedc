"""Small checkpoints: sound ones from the formats' own packages, and unsound ones built byte by byte."""

import json
import struct

import gguf
import numpy as np
import safetensors.numpy

from skerry.formats import GGUF_FORMATS

WORDS = ["a", "", "naïve", "日本語", "two\nlines"]


def save_gguf(path, alignment=None, **options):
    """A tensor in every format and a key of every type. Returns each tensor's bytes."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind in gguf.GGUFValueType:
        if kind.name != "ARRAY":
            values = {"STRING": WORDS, "BOOL": [True, False]}.get(kind.name, [100, 3, 7])
            writer.add_key_value(f"one.{kind.name}", values[0], kind)
            writer.add_key_value(f"many.{kind.name}", values, gguf.GGUFValueType.ARRAY, kind)
    random, tensors = np.random.default_rng(0), {}
    for number, name in enumerate(GGUF_FORMATS):
        kind = gguf.GGMLQuantizationType[name]
        shape = (*(2, 3)[: number % 3], 3 * gguf.GGML_QUANT_SIZES[kind][1])
        tensors[name] = random.integers(0, 256, shape, np.uint8)
        writer.add_tensor(name, tensors[name], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + value


def tensor(name=b"w", dimensions=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset)


def raw_gguf(keys=(), tensors=(), version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + 256)


def raw_safetensors(header, data=bytes(16)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


ARRAYS = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.arange(24, dtype=np.float16).reshape(2, 3, 4)}
INDEX = "model.safetensors.index.json"
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}


def sharded_model():
    """A Hugging Face folder, as file names and their contents."""
    return {
        "config.json": b'{"model_type": "llama"}',
        INDEX: json.dumps({"weight_map": SHARDS}).encode(),
        **{shard: safetensors.numpy.save({name: ARRAYS[name]}) for name, shard in SHARDS.items()},
    }


def save_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def contents(checkpoint):
    return {name: stored.read().tobytes() for name, stored in checkpoint.tensors.items()}


def as_bytes(arrays):
    return {name: array.tobytes() for name, array in arrays.items()}
