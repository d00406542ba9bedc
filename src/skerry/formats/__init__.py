"""What the bits mean: each number format as a description, and a reference codec driven by it."""

from skerry.formats.codec import Blocks, dequantize, grouped_rows, pack, unpack
from skerry.formats.description import (
    BlockFormat,
    Field,
    FloatFormat,
    Format,
    GridFormat,
    GroupedFormat,
    GroupedScheme,
    InputRounding,
    Plane,
    bits_per_weight,
    row_bytes,
)
from skerry.formats.ggml import BF16, F16, F32, FORMATS, GGUF_FORMATS, GGUF_TYPES, MXFP4
from skerry.formats.names import format_name, format_named, grouped_scheme_named

__all__ = [
    "BF16",
    "F16",
    "F32",
    "FORMATS",
    "GGUF_FORMATS",
    "GGUF_TYPES",
    "MXFP4",
    "BlockFormat",
    "Blocks",
    "Field",
    "FloatFormat",
    "Format",
    "GridFormat",
    "GroupedFormat",
    "GroupedScheme",
    "InputRounding",
    "Plane",
    "bits_per_weight",
    "dequantize",
    "format_name",
    "format_named",
    "grouped_rows",
    "grouped_scheme_named",
    "pack",
    "row_bytes",
    "unpack",
]
