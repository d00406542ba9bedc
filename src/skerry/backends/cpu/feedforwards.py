"""Experts and MLPs on the CPU's kernels, for blocks that run on another device."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from skerry.backends.cpu.descriptor import Descriptor, RowSet
from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.paged_cache import PagedCache
from skerry.backends.cpu.pool import ExpertPool
from skerry.backends.cpu.program import Buffer, Call, Guard, HostCall, Program, lay_out
from skerry.backends.cpu.recording import Recorder
from skerry.backends.cpu.recording.handles import RowPass, Tensor
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import best_instruction_set
from skerry.executor import Limits
from skerry.layers.feedforward import RoutedExperts
from skerry.ops import Feedforward, Routes, Routing

_TOKENS = 512  # at a time, which bounds the buffers


class CpuFeedforwards:
    """`layers` gives the most experts that a token takes of each, or 0 for an MLP. They share their buffers."""

    def __init__(self, layers: Mapping[Feedforward, int], threads: int, pool_bytes: int | None = None) -> None:
        isa = best_instruction_set()
        self._team, self._weights = Team(isa, threads), PackedWeights(isa)
        step = Descriptor(Limits(_TOKENS, 1, 1), 1, threads)
        routed = [RoutedExperts(each.gate, _one_each(each), each) for each, active in layers.items() if active]
        self._pool = None
        if pool_bytes is not None and routed:
            self._pool = _UnguidedPool(routed, self._weights, pool_bytes, threads)
        recorder = _Recorder(isa, step, self._weights, PagedCache([], 0, step), self._pool)
        self._x = recorder.input(next(iter(layers)).gate.weight.shape[-1])
        self._slots = recorder.slots(max(1, *layers.values()))
        recorded = {each: recorder.alone(each, self._x, self._slots if layers[each] else None) for each in layers}
        lay_out([call for calls, _ in recorded.values() for call in calls])
        self._programs = {each: (Program(calls), result) for each, (calls, result) in recorded.items()}
        self._weights.load(self._team)
        if self._pool:
            self._pool.open()

    def run(self, layer: Feedforward, x: np.ndarray, routes: tuple[np.ndarray, ...], out: np.ndarray) -> None:
        """For experts, `routes` holds each token's choices and their weights. A negative choice adds nothing."""
        program, result = self._programs[layer]
        if self._pool:
            self._pool.settle()
        for first in range(0, len(x), _TOKENS):
            some = slice(first, first + _TOKENS)
            rows, target = x[some], out[some]
            self._x.rows.resize(len(rows))
            served = self._slots.fill(*(each[some] for each in routes)) if routes else np.ones(len(rows), bool)
            if served.any():
                _array(self._x)[:] = rows
                program.run(self._team, len(rows))
                target[:] = result.array(x.shape[1])
            target[~served] = 0

    def close(self) -> None:
        self._team.close()
        if self._pool:
            self._pool.close()
        self._programs.clear()
        self._weights = PackedWeights(self._weights.isa)


@dataclass(frozen=True)
class _Slots:
    """A slot is one token's choice of an expert that is here. To the kernels it is a token that takes one expert."""

    tokens: np.ndarray  # of each slot
    choices: Tensor
    weights: Tensor
    places: np.ndarray  # [tokens, active]: each token's slots
    counted: Tensor  # [tokens, active]: 1, or 0 where `places` only repeats a slot

    def fill(self, choices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Whether each token has any slot."""
        here = choices >= 0
        tokens, ranks = here.nonzero()
        self.tokens[: len(tokens)] = tokens
        self.choices.rows.resize(len(tokens))
        _array(self.choices)[:, 0], _array(self.weights)[:, 0] = choices[here], weights[here]
        # A token repeats a slot of its own, since zero times another's NaN would not be zero.
        counts = here.sum(1)
        self.places[: len(here)] = np.maximum(counts.cumsum() - 1, 0)[:, None]
        self.places[tokens, ranks] = np.arange(len(tokens))
        counted = _array(self.counted)
        counted[:], counted[tokens, ranks] = 0, 1
        return np.asarray(counts > 0)


class _Recorder(Recorder):
    def slots(self, active: int) -> _Slots:
        rows = RowSet.dense(_TOKENS * active)
        tensors = self._new(rows, 1, np.int32), self._new(rows, 1), self._new(self._step.tokens, active)
        for tensor in tensors:
            self._plain(tensor).keep()
        return _Slots(
            np.zeros(rows.capacity, np.int32), *tensors[:2], np.zeros((_TOKENS, active), np.int32), tensors[2]
        )

    def alone(
        self, layer: Feedforward, x: Tensor, slots: _Slots | None
    ) -> tuple[list[Call | Guard | HostCall], Buffer]:
        source = self._plain(x)
        if slots:
            rows, routes = slots.choices.rows, Routes(_one_each(layer), slots.choices, slots.weights)
            y = self.experts(
                Tensor(rows, x.width, deferred=RowPass(rows, x.width, source, slots.tokens)), routes, layer
            )
            y = Tensor(
                x.rows, x.width, deferred=RowPass(x.rows, x.width, self._plain(y), slots.places, slots.counted.buffer)
            )
        else:
            y = self.feedforward(Tensor(x.rows, x.width, source), layer)  # a new handle, with no pass of another layer
        result = self._plain(y)
        calls, self._calls = self._calls, []
        return [call.call(self._isa) if isinstance(call, RowPass) else call for call in calls], result


class _UnguidedPool(ExpertPool):
    def following(self, experts: Feedforward) -> None:
        """The routers are on the other device."""


def _one_each(experts: Feedforward) -> Routing:
    return Routing(experts.gate.weight.shape[0], 1)


def _array(tensor: Tensor) -> np.ndarray:
    assert tensor.buffer
    return tensor.buffer.array(tensor.width)
