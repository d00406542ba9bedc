"""A step as CUDA graphs, with the host's work between them."""

import operator
from collections.abc import Callable
from contextlib import ExitStack

import torch

from skerry.backends.triton.ops import TritonOps


class Recording:
    """Recordings with the same `pool` share their working memory, and so must not run at once."""

    def __init__(
        self,
        forward: Callable[[TritonOps, torch.Tensor | None], torch.Tensor],
        ops: TritonOps,
        state: torch.Tensor | None,
        pool: "torch.cuda._POOL_HANDLE | None",
    ) -> None:
        self.step, self.state, self.pool = ops.step, state, pool
        self._actions: list[Callable[[], None]] = []
        stream, graphs = torch.cuda.Stream(), []
        with ExitStack() as capture:

            def begin() -> None:
                graphs.append(torch.cuda.CUDAGraph())
                capture.enter_context(
                    torch.cuda.graph(graphs[-1], self.pool, stream, capture_error_mode="thread_local")
                )

            def end() -> None:
                capture.close()
                self.pool = graphs[-1].pool()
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
