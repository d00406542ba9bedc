"""Every operation against the torch backend, on random shapes, in random ragged steps, with a random team.

Each seed compiles kernels of its own, so one runs by default. SKERRY_TEST_SEEDS=0:200 runs those from 0 to 199.
"""

import os
from dataclasses import dataclass, replace

import numpy as np
import pytest

from skerry.backends.cpu.vector import runnable
from skerry.cache.layout import CACHE_FORMATS, IndexKeys, KeysAndValues, pages_for
from skerry.cache.state import RecurrentState
from skerry.executor import Limits
from skerry.formats import BF16, F16, F32, GGUF_FORMATS, FloatFormat, GroupedFormat, InputRounding
from skerry.ops import (
    Activation,
    Convolution,
    DeltaRule,
    ExpertGroups,
    Feedforward,
    Heads,
    Linear,
    Norm,
    Rotation,
    Routing,
)
from skerry.ops.attention import Index, LatentHeads
from tests.blocks import act_order, random_stored, stacked
from tests.cpu.harness import Recorded
from tests.cpu.stepping import in_steps, on_torch

SEEDS = range(*map(int, os.environ.get("SKERRY_TEST_SEEDS", "0:1").split(":")))
# The largest error of any token and of the median one, as shares of its length or a typical one.
EXACT, ROUNDED_INPUTS = (1e-4, 1e-5), (0.1, 0.03)
CACHED = {"f16": (5e-3, 3e-4), "q8": (0.05, 2e-3), "q4": (0.5, 5e-3)}  # a number near a tie can round either way


@dataclass
class Case:
    forward: object
    widths: list
    errors: tuple = EXACT
    heads: tuple = ()
    longest: int = 40  # sequence
    vocabulary: int = 1
    ternary: bool = False  # whether inputs are -1, 0 or 1, which int8 holds exactly in any block


class Draw:
    """Each public method draws a `Case`."""

    def __init__(self, rng, store):
        self._rng, self._store = rng, store

    def _size(self, most, least=1):
        """Small sizes are as likely as large ones."""
        return int(np.exp(self._rng.uniform(np.log(least), np.log(most + 1))))

    def _one_of(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def _coin(self):
        return self._one_of(False, True)

    def _floats(self, *shape, mean=0.0, deviation=1.0):
        return self._store.floats(self._rng.normal(mean, deviation, shape))

    def _norm(self, width, group=None):
        return Norm(self._floats(width, mean=1, deviation=0.3), 0.01, group)

    def _columns(self, most):
        multiple = self._one_of(1, 32, 256)
        return multiple * self._size(most // multiple)

    def _format(self, columns):
        if self._coin():
            fitting = [format for format in GGUF_FORMATS.values() if columns % format.block == 0]
            return self._one_of(*fitting)
        element, group = self._one_of("int2", "int3", "int4", "int8", "e4m3"), self._size(2 * columns, min(columns, 8))
        format = GroupedFormat(element, columns, group, self._one_of(F16, BF16, F32))
        if element == "e4m3":
            return format
        if element == "int8" and self._coin():
            static = self._one_of(None, lambda: (0.03, 0), lambda: (0.03, 9))
            return replace(format, group=columns, input_rounding=InputRounding(not static and self._coin(), static))
        order = self._one_of(None, act_order(columns, group, self._size(99)))
        return replace(format, zero_points=self._coin(), column_groups=order)

    def _matrix(self, rows, columns, format):
        return self._store.stored(format, random_stored(format, rows, columns, self._rng))

    def _linear(self, rows, columns, formats, experts=None):
        """Its outputs are about as large as its inputs."""
        matrices = [self._matrix(rows, columns, self._one_of(*formats)) for _ in range(experts or 1)]
        weight = stacked(matrices) if experts else matrices[0]
        scale = 1 / (1e-9 + float(np.linalg.norm(weight.floats(), axis=-1).mean()))
        return Linear(weight, self._floats(*weight.shape[:-1], deviation=0.3 / scale) if self._coin() else None, scale)

    def _feedforward(self, width, experts=None):
        inner, activation = self._columns(300), self._one_of(Activation(), Activation(1.7, 1.5, 1.0))
        formats = [self._format(width) for _ in range(self._size(2))]
        gate, up = (self._linear(inner, width, formats, experts) for _ in range(2))
        return Feedforward(gate, up, self._linear(width, inner, [self._format(inner)], experts), activation)

    def _routing(self, most):
        groups, size = self._one_of(1, self._size(8)), self._size(most)
        kept, bias = self._size(groups), self._one_of(None, self._floats(groups * size, deviation=0.1))
        limit = ExpertGroups(groups, kept, self._size(min(size, 2))) if groups > 1 else None
        active, scores = self._size(min(kept * size, 20)), self._one_of("softmax", "sigmoid")
        return Routing(groups * size, active, scores, self._coin(), self._one_of(1.0, 2.5), bias, limit)

    def _heads(self, cache, queries, rotated):
        pairs = self._one_of(0, rotated // 2, self._rng.integers(rotated // 2 + 1))
        rotation = Rotation(tuple(300.0 ** -np.linspace(0, 1, pairs)), self._coin(), 1.1)
        cache = replace(cache, format=self._one_of(*CACHE_FORMATS), biased_keys=self._coin())
        return Heads(queries, cache, rotation, cache.head_size**-0.5)

    def _ordinary_heads(self, index=None):
        cached, size = self._size(3), self._size(140, 2)
        rotated = min(size, index.size) if index else size
        heads = self._heads(KeysAndValues(0, cached, size, index=index), cached * self._size(9), rotated)
        norms = [self._one_of(None, self._norm(size)) for _ in range(2)]
        return replace(heads, query_norm=norms[0], key_norm=norms[1]), [heads.queries * size, *[cached * size] * 2]

    def embedding(self):
        columns = self._columns(800)
        table = self._matrix(self._size(300), columns, self._format(columns))
        return Case(lambda ops, x: ops.add(x, ops.embed(table, 30.0), 1.0), [columns], vocabulary=table.shape[0])

    def linear(self):
        columns = self._columns(1100)
        linears = [self._linear(self._size(200), columns, [self._format(columns)]) for _ in range(self._size(3))]
        wanted = self._rng.integers(len(linears))
        errors = ROUNDED_INPUTS if getattr(linears[wanted].weight.format, "input_rounding", None) else EXACT
        return Case(lambda ops, x: ops.linear(x, *linears)[wanted], [columns], errors, longest=250, ternary=True)

    def feedforward(self):
        width = self._columns(600)
        parts = self._feedforward(width)
        return Case(lambda ops, x: ops.feedforward(x, parts), [width], _errors_of(parts), longest=250, ternary=True)

    def route(self):
        routing, part = self._routing(100), self._one_of("experts", "weights")
        return Case(lambda ops, logits: getattr(ops.route(logits, routing), part), [routing.experts])

    def experts(self):
        width, routing = self._columns(300), self._routing(5)
        parts = self._feedforward(width, routing.experts)

        def forward(ops, x, logits):
            return ops.experts(x, ops.route(logits, routing), parts)

        return Case(forward, [width, routing.experts], _errors_of(parts), longest=250, ternary=True)

    def rows(self):
        heads, size = self._size(9), self._size(90)
        width, function = heads * size, self._one_of("sigmoid", "silu")
        norm, grouped = self._norm(width), self._norm(self._one_of(size, width), size)
        parts = self._rng.permutation([size, self._size(40), self._size(40)]).tolist()

        def forward(ops, x, wide, gates):
            total = ops.add(x, ops.split(wide, *parts)[parts.index(size)], 0.7)
            return ops.add(ops.norm(total, norm), ops.gate(ops.norm(total, grouped), gates, function), 2.0)

        return Case(forward, [width, heads * sum(parts), self._one_of(1, heads, width)])

    def streams(self):
        streams, width, adds = self._size(5), self._size(300), self._coin()

        def forward(ops, x, other):
            merged, gates = ops.merge(x, other, streams), ops.agreement(x, other, streams)
            return ops.spread(merged, streams, gates, 2.0, x if adds else ops.spread(merged, streams))

        return Case(forward, [streams * width] * 2)

    def convolution(self):
        channels = self._size(1300)
        convolution = Convolution.over(channels, self._floats(channels, self._size(7)), self._size(4))
        return Case(lambda ops, x: ops.convolve(x, convolution), [channels])

    def delta_rule(self):
        key_heads, key_size, value_size = self._size(3), self._size(70), self._size(150)
        heads = key_heads * self._size(3)
        rate, bias = self._floats(heads, mean=-0.5, deviation=0.1), self._floats(heads * self._one_of(1, key_size))
        rule = DeltaRule(RecurrentState((heads, key_size, value_size)), key_heads, rate, bias, self._coin())
        widths = [bias.size, heads, *self._one_of(rule.widths, [sum(rule.widths)])]
        return Case(
            lambda ops, decays, strengths, *qkv: ops.delta_rule(qkv, decays, strengths, rule), widths, longest=80
        )

    def attention(self):
        heads, widths = self._ordinary_heads()
        sinks = self._one_of(None, self._floats(heads.queries))
        heads = replace(heads, window=self._one_of(None, self._size(400)), sinks=sinks)
        return _attending(lambda ops, *qkv: ops.attend(ops.rotate_and_cache(*qkv, heads), heads), widths, heads)

    def latent_attention(self):
        count, rank, own, shared = self._size(40), self._size(140, 2), self._size(40), self._size(40, 2)
        heads = self._heads(KeysAndValues(0, 1, rank + shared, latent=rank), count, shared)
        keys = self._floats(count, rank, own, deviation=own**-0.5)
        latent = LatentHeads(heads, self._norm(rank), keys, self._floats(count, self._size(40), rank))
        widths = [count * (own + shared), rank + shared]
        return _attending(lambda ops, *inputs: ops.attend_latent(*inputs, latent), widths, heads)

    def indexed_attention(self):
        size = self._size(50, 4)
        heads, widths = self._ordinary_heads(IndexKeys(0, size))
        index = Index(self._size(70), self._size(90), self._norm(size), self._norm(size))

        def forward(ops, index_queries, index_keys, *qkv):
            return ops.attend_indexed(ops.rotate_and_cache(*qkv, heads), index_queries, index_keys, heads, index)

        return _attending(forward, [self._size(5) * size, size, *widths], heads)


def _errors_of(feedforward):
    linears = feedforward.gate, feedforward.up, feedforward.down
    exact = all(isinstance(part.format, FloatFormat) for linear in linears for part in linear.weight.parts)
    return EXACT if exact else ROUNDED_INPUTS


def _attending(forward, widths, heads):
    return Case(forward, widths, CACHED[heads.cache.format], (heads,), longest=560)


def ragged_steps(lengths, rng):
    """For each step, its tokens of each sequence: none, one, a few or many."""
    steps, left = [], np.array(lengths)
    while left.any():
        counts = np.minimum([rng.choice([0, 1, rng.integers(9), rng.integers(length) + 1]) for length in lengths], left)
        if counts.any():
            steps.append(counts.tolist())
            left -= counts
    return steps


@pytest.mark.parametrize("operation", [name for name in vars(Draw) if not name.startswith("_")])
@pytest.mark.parametrize(
    ("isa", "seed"),  # the seeds take the instruction sets in turn, from the fastest
    [
        pytest.param(isa, seed, id=f"{isa.name}-{seed}")
        for seed in SEEDS
        for isa in [runnable()[~seed % len(runnable())]]
    ],
)
def test_it_agrees_with_torch_and_gives_the_same_bits_in_any_step(isa, seed, operation, store):
    pytest.importorskip("torch")
    rng = np.random.default_rng([seed, *operation.encode()])
    case = getattr(Draw(rng, store), operation)()
    lengths = [int(rng.integers(case.longest // 2, case.longest)), *rng.integers(1, 70, rng.integers(4)).tolist()]
    draw = (lambda shape: rng.integers(-1, 2, shape)) if case.ternary else rng.standard_normal
    sequences = [[draw((length, width)).astype(np.float32) for width in case.widths] for length in lengths]
    ids = [rng.integers(case.vocabulary, size=length).tolist() for length in lengths]

    def on_cpu(steps, threads):
        """No buffer is larger than these steps need."""
        limits = Limits(max(map(sum, steps)), max(lengths), sum(map(pages_for, lengths)), len(lengths))
        run = Recorded(isa, case.forward, case.widths, case.heads, threads, span_tokens, limits)
        return np.concatenate(in_steps(run, sequences, rng, steps, ids))

    span_tokens, one_by_one = int(rng.integers(1, 13)), np.diag(lengths).tolist()
    found = on_cpu(ragged_steps(lengths, rng), int(rng.choice([2, 3, 5, 16])))
    np.testing.assert_array_equal(found, on_cpu(one_by_one, 1))

    expected = np.concatenate(in_steps(on_torch(case.forward), sequences, rng, one_by_one, ids))
    sizes = np.linalg.norm(expected, axis=1)
    errors = np.linalg.norm(found - expected, axis=1) / np.maximum(sizes, np.sqrt(np.square(sizes).mean()) + 1e-30)
    assert errors.max() <= case.errors[0]
    assert np.median(errors) <= case.errors[1]
