"""Random stored weights in any format."""

import gguf
import numpy as np

from skerry.formats import FloatFormat


def random_stored(format, rows, columns, rng):
    """uint8 [rows, row bytes] in which every code, scale and minimum occurs, and every float is finite."""
    if isinstance(format, FloatFormat):
        return gguf.quantize(
            rng.standard_normal((rows, columns), np.float32), gguf.GGMLQuantizationType[format.name]
        ).view(np.uint8)
    stored = rng.integers(0, 256, (rows * columns // format.block, format.block_bytes), np.uint8)
    for offset in {format.d_offset, format.dmin_offset} - {None}:
        stored[:, offset : offset + 2] = rng.normal(0, 0.01, (len(stored), 1)).astype(np.float16).view(np.uint8)
    return stored.reshape(rows, -1)
