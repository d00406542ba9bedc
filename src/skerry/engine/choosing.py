"""Hands a step's logits to its requests. Where the executor has a team of threads, they share the sampling."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from skerry.backends.cpu.kernels.scheduling import WORKSPACE_BYTES
from skerry.backends.cpu.team import Team
from skerry.engine.requests import Generation, Request
from skerry.engine.sampler import batch_kernel, sampling_kernel
from skerry.engine.sampler_kernel import Choice, Choices
from skerry.errors import SkerryError
from skerry.executor import Chunk

_TOKEN = Choice.names.index("token")


class Chooser:
    def __init__(self, team: Team | None) -> None:
        self._team = team if team and team.threads > 1 else None
        self.generated = 0
        self.seconds = self.shared_seconds = 0.0  # in all, and of that with the team at work

    def accept(self, step: Sequence[tuple[Request[Any], Chunk]], logits: np.ndarray) -> None:
        """A request that cannot use its logits fails alone."""
        started = time.perf_counter()
        if self._team and len(logits) > 1:
            self._choose_together(self._team, step, logits)
        row = 0
        for request, chunk in step:
            if chunk.outputs:
                length = len(request.tokens)
                try:
                    request.accept(logits[row : row + chunk.outputs])
                except SkerryError as error:
                    request.fail(error)
                self.generated += len(request.tokens) - length
                row += chunk.outputs
        self.seconds += time.perf_counter() - started

    def _choose_together(self, team: Team, step: Sequence[tuple[Request[Any], Chunk]], logits: np.ndarray) -> None:
        """A choice depends on nothing that making it changes, so it can be made early, or in vain."""
        if logits.dtype != np.float32 or logits.strides[1] != 4 or logits[0].nbytes > WORKSPACE_BYTES // 2:
            return
        address, stride = logits.ctypes.data, logits.strides[0]
        records: list[tuple[int, ...]] = []
        owners: list[tuple[Generation, int]] = []
        for request, chunk in step:
            if chunk.outputs and isinstance(request, Generation):
                own = request.choices(address, stride, chunk.outputs)
                records += own
                owners.append((request, len(own)))
            address += chunk.outputs * stride
        if len(records) > 1:
            table = np.array(records, np.int64)
            arguments = Choices.pack(choose_token=sampling_kernel(None).address, choices=table)
            kernel, started = batch_kernel(), time.perf_counter()
            team.run_kernel(kernel, arguments, len(records))
            self.shared_seconds += time.perf_counter() - started
            tokens = iter(table[:, _TOKEN].tolist())
            for request, count in owners:
                request.chosen = dict(
                    zip(range(len(request.tokens), len(request.tokens) + count), tokens, strict=False)
                )
