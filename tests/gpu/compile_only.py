"""Compiles every kernel for a GPU that need not be there: python -m tests.gpu.compile_only CAPABILITY FORMAT...

Prints each kernel's name, its bytes of machine code and its bytes of shared memory.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from skerry.backends.triton.ops import TritonOps
from skerry.backends.triton.resident import Resident
from skerry.backends.triton.step import Shape, Step
from skerry.cache.layout import KeysAndValues
from skerry.cache.state import RecurrentState
from skerry.executor import Chunk
from skerry.formats import BF16, GroupedFormat, InputRounding
from skerry.layers.decoder import Embedding
from skerry.ops import Activation, Convolution, DeltaRule, ExpertGroups, Linear, Routing
from skerry.ops.attention import LatentHeads
from tests.blocks import act_order
from tests.gpu.random_models import RandomWeights


def compile_in_place_of_launching(capability, report):
    target, run = GPUTarget("cuda", capability, 32), triton.JITFunction.run
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = lambda *arguments, **options: report(run(*arguments, **options | {"warmup": True}))


def launch_everything(weights, names):
    linears, heads = [weights.linear(name, 1, 64, 256, bias=True) for name in names], weights.heads(0, 2, 1, 128, True)
    norm, table, cpu = weights.norm(256), weights.weight(names[0], 64, 256), torch.device("cpu")
    experts = replace(weights.feedforward((names[0],) * 3, 2, 256, 256), activation=Activation(1.702, 7.0, 1.0))
    grouped = GroupedFormat("int4", 256, 64, BF16, True, act_order(256, 64, 0), InputRounding(symmetric=False))
    others = [Linear(weights.stored([format], 32, 256)) for format in (grouped, GroupedFormat("e4m3", 256, 128, BF16))]
    vector = weights.weight("F32", 2)
    heads = replace(heads, window=128, sinks=vector)
    expansions = weights.weight("F16", 2, 512, 64), weights.weight("F16", 2, 64, 512)
    latent = LatentHeads(
        replace(heads, cache=KeysAndValues(1, 1, 576, 512), query_norm=None, key_norm=None),
        weights.norm(512),
        *expansions,
    )
    coded = replace(heads, cache=KeysAndValues(2, 1, 128, format="q4", biased_keys=True))
    coded_latent = replace(latent, heads=replace(latent.heads, cache=KeysAndValues(3, 1, 576, 512, format="q8")))
    convolution = Convolution.over(256, weights.weight("F32", 256, 4))
    rule = DeltaRule(RecurrentState((2, 128, 128)), 2, vector, vector)
    resident = Resident(
        (Embedding(table), *linears, *others, heads, coded, latent, coded_latent, norm, experts, convolution, rule),
        cpu,
        1,
    )
    resident.processors = 100
    resident.resize_cache(1)
    chunks = [Chunk([0] * 9, 0, [0], 1)]
    ops = TritonOps(chunks, resident, Step(Shape.of(chunks), 64, cpu))

    x = ops.norm(ops.embed(table, 1.0), norm)
    ops.attend(ops.rotate_and_cache(x, x, x, heads), heads)
    ops.attend(ops.rotate_and_cache(x, x, x, coded), coded)
    ops.attend_latent(x, x, latent)
    ops.attend_latent(x, x, coded_latent)
    ops.experts(x, ops.route(x, Routing(2, 2, "sigmoid", bias=vector, groups=ExpertGroups(1, 1, 2))), experts)
    ops.gate(ops.delta_rule([ops.convolve(x, convolution)] * 3, x, x, rule), x, "silu")
    for linear in linears:
        ops.linear(x[:1], linear)
    ops.linear(x[:1], *others)
    assert not ops.used_torch


if __name__ == "__main__":
    compile_in_place_of_launching(int(sys.argv[1]), lambda k: print(k.name, len(k.asm["cubin"]), k.metadata.shared))
    with tempfile.TemporaryDirectory() as folder:
        launch_everything(RandomWeights(Path(folder)), sys.argv[2:])
