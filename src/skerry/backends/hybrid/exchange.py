"""A step's rows on their way from a torch device to a worker and back, through pinned buffers."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from skerry.ops import Routes

Work = Callable[[np.ndarray, tuple[np.ndarray, ...], np.ndarray], None]


class Exchange:
    """Its buffers never move, so CUDA graphs may use them. All layers share them, as only one is under way at a time.

    `pack` and `result` only queue work on the device. `send` and `serve` are the host's part of every step.
    """

    def __init__(self, device: torch.device, tokens: int, width: int, active: int) -> None:
        self._device, self._width, pinned = device, width, device.type == "cuda"
        self._outgoing = torch.empty(tokens * (width + 2 * active), device=device)
        self._incoming = torch.empty(tokens, width, device=device)
        self._question = torch.empty(self._outgoing.shape, pin_memory=pinned)
        self._answer = torch.empty(self._incoming.shape, pin_memory=pinned)
        self._sent = torch.cuda.Event() if pinned else None

    def pack(self, x: Tensor, routes: Routes[Tensor] | None) -> torch.Size:
        parts = (x, routes.experts.float(), routes.weights) if routes else (x,)
        shape = torch.Size((len(x), sum(part.shape[1] for part in parts)))
        torch.cat(parts, 1, out=self._outgoing[: shape.numel()].view(shape))
        return shape

    def send(self, shape: torch.Size) -> None:
        size = shape.numel()
        self._question[:size].copy_(self._outgoing[:size], non_blocking=self._sent is not None)
        if self._sent:
            self._sent.record(torch.cuda.current_stream(self._device))

    def serve(self, shape: torch.Size, work: Work) -> None:
        """Waits for `send` alone, so the device computes what was queued since while the host does `work`."""
        if self._sent:
            self._sent.synchronize()  # by now the previous answer has been read too
        rows, width, answer = (
            self._question.numpy()[: shape.numel()].reshape(shape),
            self._width,
            self._answer[: shape[0]],
        )
        middle = (width + shape[1]) // 2
        routes = (rows[:, width:middle].astype(np.int32), rows[:, middle:]) if middle > width else ()
        work(rows[:, :width], routes, answer.numpy())
        self._incoming[: shape[0]].copy_(answer, non_blocking=self._sent is not None)

    def result(self, shape: torch.Size, own: Tensor | None) -> Tensor:
        incoming = self._incoming[: shape[0]]
        return incoming.clone() if own is None else own + incoming
