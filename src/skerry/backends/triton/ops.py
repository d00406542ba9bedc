"""The operations that have Triton kernels. The rest, and whatever `coverage` rules out, are the torch backend's."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from skerry.backends.torch.ops import TorchOps
from skerry.backends.triton.kernels import attention, cache_codes, decoding, products, recurrent, rotation, rows
from skerry.backends.triton.kernels.routing import Assignment, assign, route
from skerry.backends.triton.resident import Resident
from skerry.backends.triton.step import Step
from skerry.cache.layout import PAGE_TOKENS, pages_for
from skerry.executor import Chunk
from skerry.ops import Convolution, DeltaRule, Feedforward, Heads, Linear, Norm, Routes, Routing
from skerry.ops.attention import LatentHeads
from skerry.weights import Weight

Operation = TypeVar("Operation", bound=Callable[..., Any])


def _where_covered(operation: Operation) -> Operation:
    @functools.wraps(operation)
    def choose(ops: "TritonOps", *arguments: object, **named: object) -> object:
        if all(map(ops.resident.covers, (*arguments, *named.values()))):
            return operation(ops, *arguments, **named)
        return ops.through_torch(operation.__name__, *arguments, **named)

    return cast(Operation, choose)


def _contiguous(result: Any) -> Any:
    if isinstance(result, Routes):
        return Routes(**{name: _contiguous(value) for name, value in vars(result).items()})
    if isinstance(result, tuple):
        return tuple(map(_contiguous, result))
    return result.contiguous() if isinstance(result, Tensor) else result


class TritonOps:
    """No kernel waits for the device or reads the chunks, so a step can be recorded unless `used_torch`."""

    def __init__(self, chunks: Sequence[Chunk], resident: Resident, step: Step) -> None:
        self.resident = resident
        self.step = step
        self.used_torch: set[str] = set()  # the operations that did
        # Calls the host's work, which may only touch tensors that never move. A recording calls it at each replay.
        self.between_kernels: Callable[[Callable[[], None]], None] = operator.call
        self._torch = TorchOps(resident.shared_weights, chunks, resident.shared_cache, resident.shared_states)
        self._expected_norm: Norm | None = None
        self._last_sum: tuple[Tensor, Tensor] | None = None  # before and after the expected norm

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        return functools.partial(self.through_torch, operation)

    def through_torch(self, operation: str, *arguments: object, **named: object) -> Any:
        self.used_torch.add(operation)
        return _contiguous(getattr(self._torch, operation)(*arguments, **named))

    @_where_covered
    def embed(self, table: Weight, scale: float) -> Tensor:
        return decoding.embed(self.resident.packed[table], self.step.tokens, float(scale))

    @_where_covered
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm == self._expected_norm and self._last_sum and self._last_sum[0] is x:
            normed = self._last_sum[1]
        else:
            runs = rows.Sum(x.view(-1, 1, norm.group or x.shape[1]))
            normed = rows.add_and_norm(runs, self.resident.gain(norm))[1].view(x.shape)
        self._expected_norm, self._last_sum = self.resident.next_norm.get(norm, self._expected_norm), None
        return normed

    @_where_covered
    def add(self, x: Tensor, branch: Tensor, scale: float) -> Tensor:
        """A sum nearly always goes to the model's next norm, so the same kernel works that out as well."""
        norm = self._expected_norm
        gain = self.resident.gain(norm) if norm and norm.weight.size == x.shape[1] else None
        total, normed = rows.add_and_norm(rows.Sum(branch.view(x.shape)[:, None], base=x, scale=float(scale)), gain)
        self._last_sum = (total, normed) if gain else None
        return total

    @_where_covered
    def gate(self, x: Tensor, gates: Tensor, function: Literal["sigmoid", "silu"]) -> Tensor:
        return rows.gate(x, gates, times_input={"sigmoid": False, "silu": True}[function])

    @_where_covered
    def split(self, x: Tensor, *widths: int) -> tuple[Tensor, ...]:
        return self._torch.split(x, *widths)  # plain copies, which can be recorded

    @_where_covered
    def outputs(self, x: Tensor) -> Tensor:
        return x if len(self.step.outputs) == len(x) else x.index_select(0, self.step.outputs)

    @_where_covered
    def linear(self, x: Tensor, *linears: Linear) -> tuple[Tensor, ...]:
        return products.multiply(x, [self.resident.projections[linear] for linear in linears], self.resident.processors)

    @_where_covered
    def feedforward(self, x: Tensor, feedforward: Feedforward) -> Tensor:
        return self._feed(x, feedforward, None)

    @_where_covered
    def route(self, logits: Tensor, routing: Routing) -> Routes[Tensor]:
        return Routes(routing, *route(logits, routing, self.resident.optional(routing.bias)))

    @_where_covered
    def experts(self, x: Tensor, routes: Routes[Tensor], experts: Feedforward) -> Tensor:
        held = experts.gate.weight.shape[0]
        if held == routes.routing.experts:
            results = self._feed(x, experts, assign(routes.experts, held))
        else:  # a negative choice is in no group, and where there are no groups it borrows the first expert
            assignment = assign(routes.experts, held, routes.routing.experts)._replace(
                choices=routes.experts.clamp(min=0)
            )
            results = self._feed(x, experts, assignment).masked_fill_(routes.experts.view(-1, 1) < 0, 0)
        return rows.add_and_norm(rows.Sum(results.unflatten(0, routes.weights.shape), routes.weights))[0]

    @_where_covered
    def rotate_and_cache(self, queries: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
        turn = self.resident.turns[heads.rotation]
        gains = self.resident.gain(heads.query_norm), self.resident.gain(heads.key_norm)
        with self._writing(heads) as (cache, places):
            return rotation.rotate_and_cache((queries, keys, values), cache, places, self.step, heads, gains, turn)

    @_where_covered
    def attend(self, queries: Tensor, heads: Heads) -> Tensor:
        return self._attend(queries, None, heads)

    @_where_covered
    def attend_latent(self, queries: Tensor, compressed: Tensor, latent: LatentHeads) -> Tensor:
        heads, resident, tokens = latent.heads, self.resident, len(queries)
        gain, turn = resident.gain(latent.norm), resident.turns[heads.rotation]
        with self._writing(heads) as (cache, places):
            own, shared = rotation.cache_latent(queries, compressed, cache, places, self.step, heads, gain, turn)
        # Each head has matrices of its own, as an expert does.
        every_head = torch.arange(heads.queries, dtype=torch.int32, device=queries.device).repeat(tokens, 1)
        assignment = assign(every_head, heads.queries)

        def expand(x: Tensor, weight: Weight) -> Tensor:
            x = x.view(tokens * heads.queries, -1)
            return products.multiply(x, [resident.expansion(weight)], resident.processors, assignment)[0]

        mixed = self._attend(expand(own, latent.keys).view(tokens, -1), shared, heads)
        return expand(mixed, latent.values).view(tokens, -1)

    @_where_covered
    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        taps, states = self.resident.floats(convolution.weight), self.resident.states[convolution.state]
        return recurrent.convolve(x, taps, states, self.step, convolution)

    @_where_covered
    def delta_rule(self, inputs: Sequence[Tensor], decays: Tensor, strengths: Tensor, rule: DeltaRule) -> Tensor:
        gates = decays, strengths, self.resident.floats(rule.rate), self.resident.floats(rule.decay_bias)
        return recurrent.delta_rule(inputs, gates, self.resident.states[rule.state], self.step, rule)

    @contextmanager
    def _writing(self, heads: Heads) -> Iterator[tuple[Tensor, Tensor]]:
        """Pages for the step's keys and values, and each token's place there. A quantized cache takes them later."""
        cache, coding, tokens = self.resident.caches[heads.cache], self.resident.codings[heads], self.step.shape.tokens
        if coding is None:
            yield cache, self.step.places
            return
        *kinds, size = heads.cache.entry_shape
        entries = torch.empty(pages_for(tokens), *kinds, PAGE_TOKENS, size, device=cache.device)
        yield entries, self.step.in_order
        cache_codes.write(entries, cache, coding, self.step, heads)

    def _attend(self, queries: Tensor, shared: Tensor | None, heads: Heads) -> Tensor:
        cache, sinks = self.resident.caches[heads.cache], self.resident.optional(heads.sinks)
        coding = self.resident.codings[heads]
        return attention.attend(queries, shared, cache, coding, sinks, self.step, heads, self.resident.processors)

    def _feed(self, x: Tensor, parts: Feedforward, assignment: Assignment | None) -> Tensor:
        gate, up, down = (self.resident.projections[linear] for linear in (parts.gate, parts.up, parts.down))
        (inner,) = products.multiply(x, (gate, up), self.resident.processors, assignment, parts.activation)
        return products.multiply(inner, (down,), self.resident.processors, assignment)[0]
