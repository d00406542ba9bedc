"""Where the tensors of one safetensors file lie. The `safetensors` package does not give out offsets."""

from pathlib import Path
from types import MappingProxyType
from typing import Any

from skerry.checkpoints.checkpoint import RawType, StoredTensor
from skerry.checkpoints.reading import (
    MAX_HEADER_BYTES,
    checked_extents,
    damaged,
    mapped,
    parse_json,
    printable,
    truncated,
)
from skerry.errors import SkerryError
from skerry.formats import BF16, F16, F32

_RAW_TYPES = (
    *(RawType(f"I{bits}", bits // 8, f"int{bits}", 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)),
    RawType("U8", 1, "uint8", 255),
    RawType("F8_E4M3", 1, "float8_e4m3fn", 448),
    RawType("F8_E8M0", 1, "float8_e8m0fnu", 2.0**127),
)
DTYPES = MappingProxyType({format.name: format for format in (F32, F16, BF16, *_RAW_TYPES)})
NOTES = "__metadata__"
_MAX_DIMENSIONS = 8


def _is_valid(entry: Any) -> bool:
    match entry:
        case {"dtype": str(), "shape": list(shape), "data_offsets": [begin, end]} if len(shape) <= _MAX_DIMENSIONS:
            return all(type(size) is int and 0 <= size < 1 << 64 for size in (*shape, begin, end))
    return False


def _tensor(path: Path, name: str, entry: Any, data_start: int) -> StoredTensor:
    if not _is_valid(entry):
        raise damaged(path, f"tensor {name!r} has no valid dtype, shape and offsets")
    dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if dtype not in DTYPES:
        raise SkerryError(
            f"{path} stores tensor {printable(f'{name!r} as {dtype}')}, which is not supported. "
            f"Use a GGUF file, or weights with only these types: {', '.join(DTYPES)}."
        )
    tensor = StoredTensor(name, DTYPES[dtype], tuple(shape) or (1,), path, data_start + begin)
    if tensor.nbytes != end - begin:
        raise damaged(path, f"tensor {name!r} has {end - begin:,} bytes, which is wrong for {dtype} {shape}")
    return tensor


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    with mapped(path) as data:
        size, data_start = len(data), 8 + int.from_bytes(data[:8], "little")
        if data_start > size:
            raise truncated(path, f"it has {size:,} bytes, but its safetensors header claims {data_start:,}")
        if data_start > MAX_HEADER_BYTES:
            raise damaged(path, f"its header passes the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return parse_json(path, data[8:data_start], unique_keys=True), data_start


def read_notes(path: Path) -> dict[str, Any]:
    """What the file's writer says about it."""
    notes = _read_header(path)[0].get(NOTES)
    return notes if isinstance(notes, dict) else {}


def read_tensors(path: Path) -> list[StoredTensor]:
    """A scalar is given the shape [1]."""
    header, data_start = _read_header(path)
    tensors = [_tensor(path, name, entry, data_start) for name, entry in header.items() if name != NOTES]
    tensors = checked_extents(path, tensors)
    # Bytes that were added anywhere, as by a transfer in text mode, shift every weight after them.
    end = max((tensor.offset + tensor.nbytes for tensor in tensors), default=data_start)
    if extra := path.stat().st_size - end:
        raise damaged(path, f"it has {extra:,} bytes more than its header describes")
    return tensors
