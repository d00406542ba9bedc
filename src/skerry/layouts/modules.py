"""What the layouts share: claiming a module's tensors, with every type and shape checked, and reading them."""

from collections.abc import Callable, Collection, Iterator
from typing import NoReturn

import numpy as np

from skerry.checkpoints import Checkpoint, StoredTensor
from skerry.checkpoints.reading import damaged, mismatched
from skerry.formats import FloatFormat, Format, dequantize
from skerry.weights.parts import Derived, Part

FLOATS = ("F16", "BF16", "F32")


class Modules:
    """A checkpoint's tensors, while a layout replaces those of each quantized module with one weight."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._path, self._stored = checkpoint.path, checkpoint.tensors
        self.tensors: dict[str, Part] = dict(checkpoint.tensors)

    def with_suffix(self, suffix: str) -> Iterator[str]:
        """The names that end so, without that ending."""
        return (name.removesuffix(suffix) for name in self._stored if name.endswith(suffix))

    def take(self, name: str, types: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """Claims a tensor that has one of the types and, if any are given, one of the shapes."""
        if name not in self._stored or self.tensors.pop(name, None) is not self._stored[name]:
            self.refuse(f"the quantized model needs the tensor {name}, which is missing")
        tensor = self._stored[name]
        if tensor.format.name not in types:
            self.refuse(f"{name} is {tensor.format.name}, but must be {' or '.join(types)}")
        if shapes and tensor.shape not in shapes:
            self.misshapen(tensor, str(list(shapes[0])))
        return tensor

    def take_matrix(self, name: str, types: Collection[str]) -> StoredTensor:
        tensor = self.take(name, types)
        if len(tensor.shape) != 2:
            self.misshapen(tensor, "a matrix")
        return tensor

    def take_if_present(self, name: str, types: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor | None:
        return self.take(name, types, *shapes) if name in self.tensors else None

    def drop(self, *suffixes: str) -> None:
        """For the scales of values that Skerry keeps more exactly than the checkpoint asks."""
        self.tensors = {name: part for name, part in self.tensors.items() if not name.endswith(suffixes)}

    def add(
        self,
        name: str,
        codes: StoredTensor,
        format: Format,
        shape: tuple[int, ...],
        read: Callable[[int, int], np.ndarray],
    ) -> None:
        if name in self.tensors:
            self.refuse(f"it has both {name} and {codes.name}")
        self.tensors[name] = Derived(codes.name, codes.path, format, shape, read)

    def misshapen(self, tensor: StoredTensor, expected: str) -> NoReturn:
        self.refuse(f"{tensor.name} has the shape {list(tensor.shape)}, but its quantization needs {expected}")

    def refuse(self, fault: str) -> NoReturn:
        raise mismatched(self._path, fault)


Layout = Callable[[Modules], None]


def pieces(whole: int, size: int) -> int:
    return -(-whole // size)


def float_type(tensor: StoredTensor) -> FloatFormat:
    assert isinstance(tensor.format, FloatFormat)
    return tensor.format


def integers(tensor: StoredTensor) -> np.ndarray:
    return tensor.read().view(float_type(tensor).dtype)


def bits_of(tensor: StoredTensor) -> np.ndarray:
    """Each element as an unsigned integer of its size."""
    return tensor.read().view(f"u{tensor.format.block_bytes}")


def finite(tensor: StoredTensor, scales: np.ndarray) -> np.ndarray:
    """`scales`, a selection from `bits_of(tensor)`, once they are known to be numbers."""
    scales = np.ascontiguousarray(scales)
    if not np.isfinite(dequantize(tensor.format, scales.view(np.uint8))).all():
        raise damaged(tensor.path, f"tensor {tensor.name!r} has a scale that is infinite or not a number")
    return scales


def powers_of_two(tensor: StoredTensor, exponents: np.ndarray) -> np.ndarray:
    """The same for scales in E8M0."""
    if (exponents == 255).any():
        raise damaged(tensor.path, f"tensor {tensor.name!r} has a scale that is not a number")
    return exponents


def unpacked(words: np.ndarray, bits: int, first: int, stop: int) -> np.ndarray:
    """Elements `first` to `stop` of the stream of bits in each row of `words`, as uint8 [elements, rows]."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    byte, shift = np.divmod(np.arange(first, stop) * bits, 8)
    window = stream[:, byte].astype(np.uint16)
    if 8 % bits:  # elements straddle bytes
        window |= stream.take(byte + 1, axis=1, mode="clip").astype(np.uint16) << 8
    elements: np.ndarray = (window >> shift.astype(np.uint16) & (1 << bits) - 1).astype(np.uint8)
    return elements.T


def packed(elements: np.ndarray, bits: int) -> np.ndarray:
    """Each row of uint8 as a stream of bits, filled up to whole uint32 words."""
    planes = np.unpackbits(elements[..., None], -1, bits, "little").reshape(len(elements), -1)
    stream = np.packbits(np.pad(planes, ((0, 0), (0, -planes.shape[1] % 32))), -1, "little")
    return np.ascontiguousarray(stream).view(np.uint32)


def column_groups(g_idx: StoredTensor | None, group: int) -> Callable[[], np.ndarray] | None:
    """What reads the group of each column, or None if the groups are in order."""
    if g_idx is None:
        return None
    in_order = np.arange(g_idx.shape[0]) // group
    if np.array_equal(integers(g_idx), in_order):
        return None

    def read() -> np.ndarray:
        groups = np.array(integers(g_idx))
        if not np.array_equal(np.sort(groups), in_order):
            raise damaged(g_idx.path, f"tensor {g_idx.name!r} does not put {group} columns in each group")
        return groups

    read()  # so that a bad order is refused before the slow part of loading
    return read
