"""CUDA graphs imitated on the CPU, so that recording and replay are tested without a card.

As on a card, a capture launches no kernel, may not wait for a result, and binds the very tensors that it saw.
"""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        assert operation not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        run = partial(operation, *arguments, **named or {})
        result = run()
        if "empty" in operation.__name__:
            return result.zero_()  # later operations of the capture do run here, and may index with it
        if operation._schema.is_mutable:
            self.work.append(run)
        elif not operation.is_view:
            self.work.append(lambda: result.copy_(run()))
        return result

    def pool(self):
        return "shared"

    def replay(self):
        assert self.work, "torch warns of an empty graph"
        for run in self.work:
            run()


@contextmanager
def capture(graph, pool, stream, capture_error_mode):
    launch = interpreter.GridExecutor.__call__
    with pytest.MonkeyPatch.context() as patch, graph:
        patch.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: graph.work.append(partial(launch, *a, **k)))
        yield


def imitate_graphs(monkeypatch, executors):
    for name, imitation in (("CUDAGraph", Graph), ("graph", capture), ("Stream", object)):
        monkeypatch.setattr(torch.cuda, name, imitation)
    for executor in executors:
        executor._can_record = True
