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
from skerry.engine.scheduler import Step
from skerry.errors import SkerryError
from skerry.executor import Chunk

_TOKEN = Choice.names.index("token")


class Chooser:
    def __init__(self) -> None:
        self.generated = 0
        self.seconds = self.shared_seconds = 0.0  # in all, and of that with the team at work

    def accept(self, step: Step, logits: np.ndarray, team: Team | None) -> None:
        """A request that cannot use its logits fails alone."""
        started = time.perf_counter()
        chosen = self._choose_together(team, step, logits) if team and team.threads > 1 and len(logits) > 1 else {}
        row = 0
        for request, chunk in step:
            if chunk.outputs:
                self.give(request, chunk, logits[row : row + chunk.outputs], chosen.get(request, ()))
                row += chunk.outputs
        self.seconds += time.perf_counter() - started

    def give(self, request: Request[Any], chunk: Chunk, logits: np.ndarray, chosen: Sequence[int]) -> None:
        length = len(request.tokens)
        try:
            if isinstance(request, Generation):
                request.accept(logits, chunk.draft, chosen)
            else:
                request.accept(logits)
        except SkerryError as error:
            request.fail(error)
        self.generated += len(request.tokens) - length

    def _choose_together(self, team: Team, step: Step, logits: np.ndarray) -> dict[Request[Any], list[int]]:
        """A choice depends on nothing that making it changes, so it can be made early, or in vain."""
        if logits.dtype != np.float32 or logits.strides[1] != 4 or logits[0].nbytes > WORKSPACE_BYTES // 2:
            return {}
        address, stride = logits.ctypes.data, logits.strides[0]
        records: list[tuple[int, ...]] = []
        places: dict[Generation, slice] = {}
        for request, chunk in step:
            if chunk.outputs and isinstance(request, Generation):
                first = len(records)
                records += request.choices(address, stride, chunk.outputs)
                places[request] = slice(first, len(records))
            address += chunk.outputs * stride
        if len(records) < 2:
            return {}
        table = np.array(records, np.int64)
        arguments = Choices.pack(choose_token=sampling_kernel(None).address, choices=table)
        kernel, started = batch_kernel(), time.perf_counter()
        team.run_kernel(kernel, arguments, len(records))
        self.shared_seconds += time.perf_counter() - started
        tokens = table[:, _TOKEN].tolist()
        return {request: tokens[place] for request, place in places.items()}
