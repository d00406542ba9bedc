"""The checks around an encoding kernel."""

import numpy as np

from skerry.backends.cpu.vector import InstructionSet, best_instruction_set, compile_kernel
from skerry.errors import SkerryError
from skerry.formats import (
    F32,
    FORMATS,
    BlockFormat,
    FloatFormat,
    Format,
    GridFormat,
    GroupedFormat,
    dequantize,
    row_bytes,
)
from skerry.formats.codec import read_field
from skerry.quantization.encoder.importance import usable_importance
from skerry.quantization.encoder.kernel import encode


class UnstorableError(SkerryError):
    """Numbers that the format cannot hold. The message follows the name of whatever holds them."""


_NOT_FINITE = "holds NaN or infinite values, so the checkpoint is damaged. Download or export it again."


class Encoder:
    """Converts rows from one format to another. Each block's bytes depend on that block alone. Thread-safe."""

    def __init__(self, source: Format, target: Format, isa: InstructionSet | None = None) -> None:
        self._source, self._target = source, target
        self._floats = source if isinstance(source, FloatFormat) else F32
        self._copies = source is target and not isinstance(source, FloatFormat)
        if not self._copies:
            self._isa, self._written = isa or best_instruction_set(), writable(target)

    def __call__(self, rows: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
        """uint8 [rows, source row bytes] to uint8 [rows, target row bytes].

        `importance` [columns] weights each column's squared error, on top of the search's own care for outliers.
        """
        if not isinstance(self._source, FloatFormat):
            if not _is_finite(self._source, rows):
                raise UnstorableError(_NOT_FINITE)
            if self._copies:
                return rows
            with np.errstate(invalid="ignore", over="ignore"):  # the kernel finds these
                rows = np.ascontiguousarray(dequantize(self._source, rows)).view(np.uint8)
        rows = np.ascontiguousarray(rows)
        columns = rows.shape[1] // self._floats.block_bytes
        if columns % self._target.block:
            raise ValueError(f"rows of {columns} do not divide into blocks of {self._target.name}")
        if importance is not None and importance.shape != (columns,):
            raise ValueError(f"an importance of shape {importance.shape} does not suit rows of {columns}")
        by_column = None if importance is None else usable_importance(importance)
        weighting = () if by_column is None else (by_column, columns // self._target.block)
        kernel = compile_kernel(self._isa, encode, self._floats, self._written)
        stored = np.empty((len(rows), row_bytes(self._target, columns)), np.uint8)
        blocks = stored.size // self._target.block_bytes
        peak = np.uint32(kernel(rows, stored, blocks, *weighting)).view(np.float32)
        check_peak(float(peak), self._target)
        return stored


def writable(format: Format) -> BlockFormat | FloatFormat | GridFormat:
    if isinstance(format, GroupedFormat) or format.name not in FORMATS:
        raise SkerryError(f"{format.name} can be read but not written. Use one of {', '.join(FORMATS)}.")
    return format


def check_peak(peak: float, format: Format) -> None:
    """Refuse values whose largest magnitude is NaN, or more than the format can hold."""
    if not np.isfinite(peak):
        raise UnstorableError(_NOT_FINITE)
    if peak > largest_value(format):
        raise UnstorableError(
            f"holds a value of magnitude {peak:.3g}, and {format.name} stores none above "
            f"{largest_value(format):.3g}. Use the scheme BF16 or F32."
        )


def _is_finite(format: Format, rows: np.ndarray) -> bool:
    """Whether the scales of GGUF blocks are, since those may be copied without being decoded."""
    blocks = rows.reshape(-1, format.block_bytes)
    if isinstance(format, GridFormat):
        return bool(np.isfinite(read_field(np, format.d, blocks).astype(np.uint16).view(np.float16)).all())
    if not isinstance(format, BlockFormat):
        return True
    if format.d_is_exponent:
        return bool((blocks[:, format.d_offset] != 0xFF).all())  # E8M0's NaN
    offsets = [offset for offset in (format.d_offset, format.dmin_offset) if offset is not None]
    return all(np.isfinite(blocks[:, offset : offset + 2].view(np.float16)).all() for offset in offsets)


def largest_value(format: Format) -> float:
    """The magnitude up to which a format can hold any block."""
    if isinstance(format, FloatFormat):
        return format.largest
    if isinstance(format, GroupedFormat):  # whose scales may have to pass through float16
        steps: float = (1 << format.bits - 1) - 1
    elif isinstance(format, GridFormat):  # whose entries cannot all be at the top level
        steps = format.unit * ((2 << format.scales.bits) - 1) * format.levels[0][1]
    elif format.dmin_offset is None:
        steps = -format.levels[0] * (format.scales.zero if format.scales else 1)
    else:
        steps = (1 << format.mins.bits) - 1 if format.mins else 1
    return float(np.finfo(np.float16).max) * steps
