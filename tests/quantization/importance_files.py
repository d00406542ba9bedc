"""Importance matrices in both of llama.cpp's forms, and the weights that they cover."""

import struct

import gguf
import numpy as np

from skerry.weights import Weight

QUERY = Weight("q", "blk.0.attn_q.weight", "attention", 0, (8, 4), ())
UP = Weight("up", "blk.0.ffn_up_exps.weight", "expert", 0, (3, 8, 2), ())
NORM = Weight("norm", "blk.0.attn_norm.weight", "norm", 0, (4,), ())
WEIGHTS = [QUERY, UP, NORM]
ENTRIES = {QUERY.gguf_name: ([[2, 4, 6, 0]], [2]), UP.gguf_name: ([[3, 6], [0, 0], [5, 2]], [3, 0, 1])}


def write_gguf(path, entries):
    writer = gguf.GGUFWriter(path, "imatrix")
    for name, (sums, counts) in entries.items():
        writer.add_tensor(f"{name}.in_sum2", np.array(sums, np.float32))
        if counts:
            writer.add_tensor(f"{name}.counts", np.array(counts, np.float32)[:, None])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def legacy_bytes(calls, values):
    name = UP.gguf_name.encode()
    return struct.pack(f"<ii{len(name)}sii{len(values)}f", 1, len(name), name, calls, len(values), *values)
