"""Tests the GPU kernels on this machine's card, then times them on random weights: python -m benchmarks.gpu"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
import triton
from triton.testing import do_bench, do_bench_cudagraph

from benchmarks import argument_parser
from benchmarks.gpu.hybrid import random_model, time_hybrid
from skerry.backends.torch.devices import free_bytes
from skerry.backends.triton.device import open_device, processors
from skerry.backends.triton.executor import TritonExecutor
from skerry.backends.triton.kernels.products import Projection, multiply
from skerry.backends.triton.packing import pack
from skerry.cache.layout import pages_for
from skerry.checkpoints import open_checkpoint
from skerry.engine.arguments import byte_size
from skerry.errors import SkerryError
from skerry.executor import Chunk, Limits
from skerry.formats import FORMATS, GridFormat
from skerry.layers.cache_format import with_cache_format
from skerry.models import build_model
from tests.gpu.random_models import GRANITE_1B_A400M, QWEN3_30B_A3B, RandomWeights, random_decoder

MODELS = {"Granite-1B-A400M": (GRANITE_1B_A400M, "granitemoe"), "Qwen3-30B-A3B": (QWEN3_30B_A3B, "qwen3_moe")}
PROMPT = 512
DEEP = 16384
TESTS = "tests/gpu", "tests/models/test_forward.py", "tests/layouts/test_logits.py", "-k", "gpu or triton"


def seconds(action, repeats):
    """The median by the host's clock, after two calls that compile and record. `action` waits for its result."""
    times = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def time_products(weights, device):
    rows, columns, tokens = 28672, 8192, 2048
    source = torch.rand(1 << 28, device=device)
    target = torch.empty_like(source)
    bandwidth = 2e3 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median")
    x = torch.randn(tokens, columns, device=device)
    print(f"\nA copy reads and writes {bandwidth / 1e9:.0f} GB/s. Products with {rows} x {columns} weights:\n")
    print(f"| format | one token, GB/s | of a copy | {tokens} tokens, TFLOP/s |\n|---|---|---|---|")
    for name in (name for name, format in FORMATS.items() if not isinstance(format, GridFormat)):
        weight = weights.weight(name, rows, columns)
        # Taking turns among copies keeps the weights out of the GPU's cache.
        copies = itertools.cycle([Projection(pack(weight, device), None, 1.0) for _ in range(2)])

        def product(count, copies=copies):
            return multiply(x[:count], [next(copies)], processors(device))

        rate = 1e3 * weight.nbytes / do_bench_cudagraph(lambda: product(1), rep=5, return_mode="median")
        flops = 2e3 * weight.size * tokens / do_bench(lambda: product(tokens), return_mode="median")
        print(f"| {name} | {rate / 1e9:.0f} | {rate / bandwidth:.0%} | {flops / 1e12:.0f} |")


def time_skerry(decoder):
    """Tokens a second. Each step ends with its logits on the host."""
    each, rng = pages_for(DEEP + PROMPT), np.random.default_rng(0)
    executor = TritonExecutor(decoder, Limits(PROMPT, DEEP + PROMPT, 2 * each))

    def step(tokens, start, sequences=1):
        ids = rng.integers(decoder.vocabulary, size=(sequences, tokens)).tolist()
        size = pages_for(start + tokens)
        executor.run([Chunk(ids[i], start, range(i * size, (i + 1) * size), 1) for i in range(sequences)])

    for start in range(0, DEEP + PROMPT, PROMPT):
        step(PROMPT, start)
    rates = {
        f"decode after {PROMPT} tokens": 1 / seconds(lambda: step(1, PROMPT), 64),
        f"decode after {DEEP} tokens": 1 / seconds(lambda: step(1, DEEP), 64),
        "decode 16 sequences": 16 / seconds(lambda: step(1, PROMPT, 16), 32),
        f"prompt of {PROMPT} tokens": PROMPT / seconds(lambda: step(PROMPT, 0), 8),
        f"prompt of {PROMPT - 12} tokens, not replayed": (PROMPT - 12) / seconds(lambda: step(PROMPT - 12, 0), 8),
        f"{PROMPT} more after {DEEP} tokens": PROMPT / seconds(lambda: step(PROMPT, DEEP), 8),
    }
    executor.close()
    return rates


@torch.inference_mode()
def time_transformers(sizes, model_type, device):
    """The same shape in BF16 with transformers' default settings, if the GPU has room for it."""
    inner = "moe_intermediate_size" if model_type == "qwen3_moe" else "intermediate_size"
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=sizes.layers, hidden_size=sizes.width, num_attention_heads=sizes.queries,
        num_key_value_heads=sizes.cached, head_dim=sizes.head_size, vocab_size=sizes.vocabulary,
        num_local_experts=sizes.experts, num_experts_per_tok=sizes.active, tie_word_embeddings=sizes.tied,
        **{inner: sizes.inner},
    )  # fmt: skip
    if 1.2 * 2 * sizes.layers * sizes.experts * 3 * sizes.inner * sizes.width > free_bytes(device):
        return {}
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(sizes.vocabulary, (1, PROMPT), device=device)

    def generate(tokens):
        return seconds(lambda: model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens).cpu(), 3)

    first = generate(1)
    return {f"decode after {PROMPT} tokens": 16 / (generate(17) - first), f"prompt of {PROMPT} tokens": PROMPT / first}


def time_models(weights, device):
    for name, (sizes, model_type) in MODELS.items():
        decoder = random_decoder(weights, sizes)
        ours, theirs = time_skerry(decoder), time_transformers(sizes, model_type, device)
        for kv in ("q8", "q4"):
            ours |= {f"{case}, {kv} cache": rate for case, rate in time_skerry(with_cache_format(decoder, kv)).items()}
        print(f"\n| {name}, tokens/s | Skerry, Q4_K and Q6_K | transformers, BF16 |\n|---|---|---|")
        for case, rate in ours.items():
            print(f"| {case} | {rate:.0f} | {f'{theirs[case]:.0f}' if case in theirs else ''} |")


def time_file(path):
    """Any model. Its steps follow one another, as a recurrent state needs."""
    decoder, rng, each = build_model(open_checkpoint(path)).decoder, np.random.default_rng(0), pages_for(2 * PROMPT)
    executor, lengths = TritonExecutor(decoder, Limits(PROMPT, 2 * PROMPT, 16 * each, slots=16)), [0] * 16

    def step(tokens, sequences):
        chunks = []
        for slot in sequences:
            start, ids = lengths[slot] if tokens == 1 else 0, rng.integers(decoder.vocabulary, size=tokens).tolist()
            chunks.append(Chunk(ids, start, range(slot * each, (slot + 1) * each), 1, slot))
            lengths[slot] = start + tokens
        executor.run(chunks)

    for slot in range(16):
        step(PROMPT, [slot])
    prompt = PROMPT / seconds(lambda: step(PROMPT, [0]), 8)
    one, many = 1 / seconds(lambda: step(1, [0]), 64), 16 / seconds(lambda: step(1, range(16)), 32)
    print(f"{path.name}, tokens/s: decode {one:.0f}, decode 16 sequences {many:.0f}, prompt of {PROMPT} {prompt:.0f}")
    print(f"Through torch: {', '.join(sorted(executor.latest_ops.used_torch)) or 'nothing'}", flush=True)
    executor.close()


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=["tests", "products", "models", "hybrid"])
    parser.add_argument("--file", type=Path, help="only time this model, such as one from benchmarks.random_model")
    parser.add_argument("--gpu-memory", default="12GiB", help="the cap for the hybrid part")
    parser.add_argument("--llama-bench", type=Path, help="a CUDA build, to compare the hybrid part with")
    arguments = parser.parse_args()
    only, cap = arguments.only, byte_size("gpu_memory", arguments.gpu_memory)
    device = open_device("cuda")
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, triton, transformers))
    print(f"{torch.cuda.get_device_name(device)}, {versions}", flush=True)
    if arguments.file and only != "hybrid":
        return time_file(arguments.file)
    if only in (None, "tests") and subprocess.call([sys.executable, "-m", "pytest", "-qn8", *TESTS]):
        sys.exit("The GPU tests failed, so nothing was timed.")
    with tempfile.TemporaryDirectory() as folder:
        weights = RandomWeights(Path(folder))
        if only in (None, "products"):
            time_products(weights, device)
        if only in (None, "models"):
            time_models(weights, device)
        if only in (None, "hybrid"):
            torch.cuda.empty_cache()
            time_hybrid(arguments.file or random_model(Path(folder)), str(device), cap, arguments.llama_bench)


if __name__ == "__main__":
    try:
        main()
    except SkerryError as error:
        sys.exit(str(error))
