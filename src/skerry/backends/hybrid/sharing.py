"""A block whose experts or MLPs are partly elsewhere. Its own `forward` runs over operations that share them out."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from skerry.backends.hybrid.exchange import Exchange
from skerry.backends.hybrid.subsets import Subset
from skerry.backends.hybrid.workers import DeviceWorker, Worker, apply, numbers_on, torch_device
from skerry.layers.decoder import Layer
from skerry.layers.feedforward import RoutedExperts
from skerry.layers.rebuilding import rebuilt
from skerry.ops import Feedforward, Ops, Routes, T
from skerry.planning.placement import Device, Split


@dataclass
class Phase:
    prompt_tokens: int = 0  # all of the step's tokens, unless it only decodes


class Workers(NamedTuple):
    usual: Worker
    for_prompts: Worker | None


class Away:
    """One layer's experts, or an MLP, as its block sees it. `exchange` is None if the block is on the CPU's kernels."""

    def __init__(
        self, whole: Feedforward, split: Split, home: Device, exchange: Exchange | None, workers: Workers, phase: Phase
    ) -> None:
        kept = Subset.of(whole, split.kept) if split.kept else None
        self.kept = kept.feedforward if kept else None
        # Of the tokens that chose each expert, in the steps that reached the host. An MLP's stays zero.
        self.counts = np.zeros(whole.gate.weight.shape[:-2], np.int64)
        self._home, self._exchange, self._workers, self._phase = home, exchange, workers, phase
        self._threshold = split.threshold
        self._numbers = numbers_on(torch_device(home), kept) if kept else None

    def forward(self, ops: Any, x: Any, routes: Routes[Any] | None) -> Any:
        if not (exchange := self._exchange):
            return self._from_the_host(ops, x, routes)
        worker = self._current_worker()
        if isinstance(worker, DeviceWorker) and worker.device == self._home and worker is self._workers.for_prompts:
            own = self._own(ops, x, routes)
            return worker.compute(x, routes) if own is None else own + worker.compute(x, routes)
        shape = exchange.pack(x, routes)
        between = ops.between_kernels if self._home.backend == "triton" else operator.call
        send, serve = partial(exchange.send, shape), partial(exchange.serve, shape, self._work)
        if self.kept:
            between(send)
        own = self._own(ops, x, routes)
        between(serve if self.kept else partial(_in_turn, send, serve))
        return exchange.result(shape, own)

    def _own(self, ops: Any, x: Tensor, routes: Routes[Tensor] | None) -> Tensor | None:
        return apply(ops, x, routes, self.kept, self._numbers) if self.kept else None

    def _from_the_host(self, ops: Ops[T], x: T, routes: Routes[T] | None) -> T:
        chosen: dict[int, np.ndarray] = {}
        for place, tensor in enumerate((routes.experts, routes.weights) if routes else ()):
            ops.on_host(tensor, _noting(chosen, place))

        def work(rows: np.ndarray) -> np.ndarray:
            out = np.empty_like(rows)
            self._work(rows, tuple(chosen.values()), out)
            return out

        return ops.on_host(x, work)

    def _current_worker(self) -> Worker:
        usual, for_prompts = self._workers
        return for_prompts if for_prompts and self._phase.prompt_tokens > self._threshold else usual

    def _work(self, x: np.ndarray, routes: tuple[np.ndarray, ...], out: np.ndarray) -> None:
        if routes:
            np.add.at(self.counts, routes[0], 1)
        self._current_worker().run(x, routes, out)


def _in_turn(*works: Callable[[], None]) -> None:
    for work in works:
        work()


def _noting(notes: dict[int, np.ndarray], place: int) -> Callable[[np.ndarray], np.ndarray]:
    def note(values: np.ndarray) -> np.ndarray:
        notes[place] = values
        return values

    return note


@dataclass(frozen=True)
class SharingBlock:
    local: object  # the block without what is elsewhere, from which a backend learns what to load
    run: Callable[[Any, Any], Any]
    away: Mapping[Feedforward, Away] = field(compare=False)

    @classmethod
    def of(cls, block: Layer, away: Mapping[Feedforward, Away]) -> "SharingBlock":
        def unrouted(node: Any) -> Any:
            is_away = isinstance(node, RoutedExperts) and node.experts in away
            return (node.router, node.routing, node.experts) if is_away else node

        def local(node: Any) -> Any:
            return away[node].kept if isinstance(node, Feedforward) and node in away else node

        return cls(rebuilt(rebuilt(block, unrouted), local), block.forward, away)

    def forward(self, ops: Ops[T], x: T) -> T:
        return cast(T, self.run(_SharingOps(ops, self.away), x))


class _SharingOps:
    def __init__(self, ops: Any, away: Mapping[Feedforward, Away]) -> None:
        self._ops, self._away = ops, away

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._ops, operation)

    def feedforward(self, x: Any, feedforward: Feedforward) -> Any:
        away = self._away.get(feedforward)
        return away.forward(self._ops, x, None) if away else self._ops.feedforward(x, feedforward)

    def experts(self, x: Any, routes: Routes[Any], experts: Feedforward) -> Any:
        away = self._away.get(experts)
        return away.forward(self._ops, x, routes) if away else self._ops.experts(x, routes, experts)
