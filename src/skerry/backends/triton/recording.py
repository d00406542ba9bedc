"""A step as CUDA graphs, with the host's work between them."""

import operator
from collections.abc import Callable
from contextlib import ExitStack

import torch

from skerry.backends.triton.ops import TritonOps


class Recording:
    """It shares its working memory with an `earlier` one, and so the two must not run at once."""

    def __init__(
        self,
        forward: Callable[[TritonOps, torch.Tensor | None], torch.Tensor],
        ops: TritonOps,
        state: torch.Tensor | None,
        earlier: "Recording | None",
    ) -> None:
        self.step, self.state = ops.step, state
        self._pool: torch.cuda._POOL_HANDLE | None = earlier._pool if earlier else None
        # torch lends freed memory again only on the stream that it was first used on.
        self._stream: torch.cuda.Stream = earlier._stream if earlier else torch.cuda.Stream()
        self._actions: list[Callable[[], None]] = []
        graphs = []
        with ExitStack() as capture:

            def begin() -> None:
                graphs.append(torch.cuda.CUDAGraph())
                capture.enter_context(
                    torch.cuda.graph(graphs[-1], self._pool, self._stream, capture_error_mode="thread_local")
                )

            def end() -> None:
                capture.close()
                self._pool = graphs[-1].pool()
                self._actions.append(graphs[-1].replay)

            def cut(work: Callable[[], None]) -> None:
                end()
                self._actions.append(work)
                begin()

            ops.between_kernels = cut
            begin()
            self.result = forward(ops, state)
            end()
        ops.between_kernels = operator.call

    def replay(self) -> None:
        for action in self._actions:
            action()
