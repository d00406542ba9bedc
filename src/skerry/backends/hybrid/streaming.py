"""Streaming experts to a device for a prompt: one layer is copied in while the one before it is in use."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.functional import pad

from skerry.backends.hybrid.workers import LESS_ON_DEVICE, Loaded, torch_device
from skerry.backends.torch.devices import working_on
from skerry.errors import SkerryError
from skerry.ops import Feedforward
from skerry.planning.placement import Device

_ALIGNMENT = 256
_PIECE_BYTES = 1 << 24  # torch rounds each pinned allocation up to a power of two


class Conveyor:
    """Each layer is packed once and kept in pinned RAM. Its tensors become views of one of two buffers, in turn."""

    def __init__(self, layers: Sequence[Feedforward], device: Device) -> None:
        where = torch_device(device)
        self._stream = torch.cuda.Stream(where) if where.type == "cuda" else None
        self._layers: list[Loaded] = []
        self._images: list[list[Tensor]] = []
        self._holding: list[int | None] = [None, None]
        with working_on(where, "preparing experts for streaming", LESS_ON_DEVICE):
            shapes = [self._park(Loaded(layer, device)) for layer in layers]
            size = max(sum(map(len, image)) for image in self._images)
            self._buffers = torch.empty(2, size, dtype=torch.uint8, device=where)
        if self._stream:
            self._buffers.record_stream(self._stream)
        for index, layer in enumerate(self._layers):
            start = 0
            for tensor, shape in zip(layer.tensors, shapes[index], strict=True):
                size = shape.numel() * tensor.element_size()
                tensor.data = self._buffers[index % 2, start : start + size].view(tensor.dtype).view(shape)
                start += size + -size % _ALIGNMENT

    def bring(self, index: int) -> Loaded:
        """Work that is queued after this call finds the layer's weights in place."""
        self._fetch(index)
        arrived = self._stream.record_event() if self._stream else None
        if index + 1 < len(self._layers):
            self._fetch(index + 1)
        if arrived:
            torch.cuda.current_stream(self._buffers.device).wait_event(arrived)
        return self._layers[index]

    def _park(self, layer: Loaded) -> list[torch.Size]:
        """Moves the layer's bytes to RAM, and gives the shapes that its tensors had."""
        shapes, flat = [tensor.shape for tensor in layer.tensors], []
        for tensor in layer.tensors:
            flat.append(pad(tensor.flatten().view(torch.uint8), (0, -tensor.nbytes % _ALIGNMENT)))
            tensor.data = tensor.new_empty(0)
        pieces, pinned = torch.cat(flat).split(_PIECE_BYTES), self._stream is not None
        self._images.append([_in_ram(len(piece), pinned).copy_(piece) for piece in pieces])
        self._layers.append(layer)
        return shapes

    def _fetch(self, index: int) -> None:
        if self._holding[index % 2] != index:
            self._holding[index % 2] = None  # in case of Ctrl-C
            with self._copying():
                for target, piece in zip(
                    self._buffers[index % 2].split(_PIECE_BYTES), self._images[index], strict=False
                ):
                    target[: len(piece)].copy_(piece, non_blocking=self._stream is not None)
            self._holding[index % 2] = index

    def _copying(self) -> AbstractContextManager[object]:
        """The copy starts once all that is queued is done, which includes the last use of its buffer."""
        if not self._stream:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._buffers.device))
        return torch.cuda.stream(self._stream)


def _in_ram(size: int, pinned: bool) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
    except RuntimeError:  # a system may pin less than is free
        raise SkerryError(
            "Cannot pin enough RAM to stream the experts for prompts. Give a --memory with no room for a second copy "
            "of them, or leave them on the CPU with the rule `- {match: {role: expert}, prefill_device: cpu}`."
        ) from None
