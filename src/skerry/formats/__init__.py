"""What the bits mean: each number format as a description, and a reference codec driven by it."""

from skerry.formats.codec import Blocks, dequantize, pack, unpack
from skerry.formats.description import BlockFormat, Field, FloatFormat, Format, Plane, bits_per_weight, row_bytes
from skerry.formats.ggml import BF16, F16, F32, FORMATS, format_named

__all__ = [
    "BF16",
    "F16",
    "F32",
    "FORMATS",
    "BlockFormat",
    "Blocks",
    "Field",
    "FloatFormat",
    "Format",
    "Plane",
    "bits_per_weight",
    "dequantize",
    "format_named",
    "pack",
    "row_bytes",
    "unpack",
]
