"""Compiles every kernel for a GPU that need not be there: python -m tests.gpu.compile_only CAPABILITY FORMAT...

Prints each kernel's name, its bytes of machine code and its bytes of shared memory.
"""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from skerry.backends.torch.weights import TorchWeights
from skerry.backends.triton.ops import TritonOps
from skerry.backends.triton.resident import Resident
from skerry.backends.triton.step import Shape, Step
from skerry.executor import Chunk
from skerry.layers.decoder import Embedding
from skerry.ops import Routing
from tests.gpu.random_models import RandomWeights


def compile_in_place_of_launching(capability, report):
    target, run = GPUTarget("cuda", capability, 32), triton.JITFunction.run
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = lambda *arguments, **options: report(run(*arguments, **options | {"warmup": True}))


def launch_everything(weights, names):
    linears, heads = [weights.linear(name, 1, 64, 256, bias=True) for name in names], weights.heads(0, 2, 1, 128, True)
    norm, table, cpu = weights.norm(256), weights.weight(names[0], 64, 256), torch.device("cpu")
    experts = weights.feedforward((names[0],) * 3, 2, 256, 256)
    resident = Resident((Embedding(table), *linears, heads, norm, experts), cpu)
    resident.processors = 100
    resident.resize_cache(1)
    chunks = [Chunk([0] * 9, 0, [0], 1)]
    ops = TritonOps(TorchWeights(), chunks, resident, Step(Shape.of(chunks), 64, cpu))

    x = ops.norm(ops.embed(table, 1.0), norm)
    ops.attend(ops.rotate_and_cache(x, x, x, heads), heads)
    ops.experts(x, ops.route(x, Routing(2, 2)), experts)
    for linear in linears:
        ops.linear(x[:1], linear)


if __name__ == "__main__":
    compile_in_place_of_launching(int(sys.argv[1]), lambda k: print(k.name, len(k.asm["cubin"]), k.metadata.shared))
    with tempfile.TemporaryDirectory() as folder:
        launch_everything(RandomWeights(Path(folder)), sys.argv[2:])
