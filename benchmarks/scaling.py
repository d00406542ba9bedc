"""CPU time and peak memory for each unit of a job, at a usual size and at ten times that; and what 50 loads leave.

    python -m benchmarks.scaling [--only WORD] [--scale 1]

The models are random and tiny, so that Python's share shows, and their attention has a window, so that every job is
linear. Each measurement has a process of its own, and one thread. It needs Linux, for the peak memory.
It exits with 1 if a unit takes over twice the time or memory in the larger job, or if the loads leave anything.
"""

import gc
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import skerry
from benchmarks import argument_parser
from benchmarks.random_model import config_of, write_random_model

MOST_GROWTH = 2
NOISE_BYTES = 2 << 20  # by which the allocators alone move the resident set
LOADS = 50
WIDTH, LAYERS, VOCABULARY = 64, 2, 256
SAMPLING = {"seed": 0, "ignore_eos": True}


def windowed(folder: Path, experts: int = 8) -> Path:
    """A Mixtral with a token for each byte. Its experts are stored one by one, which is the most work to load."""
    folder /= f"mixtral-{experts}"
    if folder.exists():
        return folder
    folder.mkdir()
    config = {
        "model_type": "mixtral", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS, "num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 128,
        "num_local_experts": experts, "num_experts_per_tok": 2, "max_position_embeddings": 1 << 20,
    }  # fmt: skip
    shapes = {"model.embed_tokens": (VOCABULARY, WIDTH), "lm_head": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}
    for layer in range(LAYERS):
        parts = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,))
        parts |= {f"self_attn.{letter}_proj": (WIDTH, WIDTH) for letter in "qkvo"}
        parts |= {f"block_sparse_moe.experts.{i}.w{j}": (WIDTH, WIDTH) for i in range(experts) for j in (1, 2, 3)}
        parts["block_sparse_moe.gate"] = (experts, WIDTH)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def recurrent(folder: Path) -> Path:
    """A Kimi Linear with only its delta-rule layers."""
    if not (path := folder / "recurrent.gguf").exists():
        config = config_of("kimi-linear-48b-a3b", LAYERS)
        config |= dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), WIDTH)
        config |= {"vocab_size": VOCABULARY, "num_experts": 8, "num_experts_per_token": 2}
        config["linear_attn_config"] |= {"num_heads": 2, "head_dim": 32}
        write_random_model(config | {"max_position_embeddings": 1 << 20}, path, "F32")
    return path


def ids(count: int) -> list[int]:
    return random.choices(range(VOCABULARY), k=count)


def prompt(model: skerry.Model, tokens: int) -> None:
    model.generate(ids(tokens), max_tokens=1)


def branching_prompts(model: skerry.Model, tokens: int) -> None:
    opening = ids(tokens * 3 // 4)
    for _ in range(3):
        model.generate(opening + ids(tokens // 4), max_tokens=1)


def chat(model: skerry.Model, turns: int) -> None:
    messages = [{"role": role, "content": "Some words."} for _ in range(turns) for role in ("assistant", "user")]
    model.chat(messages, max_tokens=1, reuse_prefix=False)


def answer(model: skerry.Model, tokens: int) -> None:
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}
    model.generate([1], max_tokens=tokens, stop=["never said"], logprobs=1, **penalties, **SAMPLING)


def repeating_answer(model: skerry.Model, tokens: int) -> None:
    model.generate([1], max_tokens=tokens, logit_bias={40: 100, 41: 97}, **SAMPLING)


def whole_batch(model: skerry.Model, prompts: int) -> None:
    model.generate_batch([ids(80) for _ in range(prompts)], max_tokens=16, **SAMPLING)


def open_streams(model: skerry.Model, streams: int) -> None:
    batch = model.batch()
    for _ in range(streams):
        batch.add(model.stream(ids(80), max_tokens=16, **SAMPLING))
    while batch:
        batch.step()


def likelihoods(model: skerry.Model, pairs: int) -> None:
    model.likelihoods([(ids(80), ids(4)) for _ in range(pairs)])


class Job(NamedTuple):
    name: str
    unit: str
    usual: int
    work: Callable[[skerry.Model, int], None] | None  # None loads a model with that many experts, and runs it
    model: Callable[[Path], Path] = windowed
    persists: bool = False


JOBS = (
    Job("a prompt", "token", 8192, prompt),
    Job("prompts that branch", "token", 4096, branching_prompts),
    Job("prompts that branch, recurrent", "token", 4096, branching_prompts, recurrent),
    Job("prompts that branch, also kept on disk", "token", 4096, branching_prompts, persists=True),
    Job("a chat's history", "turn", 100, chat),
    Job("an answer with penalties and a stop string", "token", 512, answer),
    Job("an answer that is drafted", "token", 512, repeating_answer),
    Job("generate_batch", "prompt", 64, whole_batch),
    Job("a Batch", "stream", 128, open_streams),
    Job("a Batch, recurrent", "stream", 128, open_streams, recurrent),
    Job("likelihoods", "pair", 64, likelihoods),
    Job("loading, and a prompt", "expert", 128, None),
)


def resident_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(job: Job, size: int, path: Path, warm_path: Path) -> tuple[float, int]:
    """CPU seconds, and the most bytes that were resident beyond those before."""
    random.seed(size)
    with skerry.load(warm_path, threads=1, persist_cache="8MiB" if job.persists else None) as model:
        (job.work or prompt)(model, 8)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, started = resident_bytes("VmRSS"), time.process_time()
        if job.work:
            job.work(model, size)
        else:
            with skerry.load(path, threads=1) as larger:
                prompt(larger, 512)
        return time.process_time() - started, resident_bytes("VmHWM") - before


def left_by_loads(path: Path) -> dict[str, int]:
    process = psutil.Process()

    def held_after(loads: int) -> dict[str, int]:
        for _ in range(loads):
            with skerry.load(path, threads=2) as model:
                model.generate(ids(200), max_tokens=4)
        gc.collect()
        maps = len(process.memory_maps(grouped=False))
        held = process.num_threads(), process.num_fds(), maps, process.memory_info().rss
        return dict(zip(("threads", "open files", "mappings", "bytes"), held, strict=True))

    before = held_after(5)
    return {name: count - before[name] for name, count in held_after(LOADS).items()}


def in_own_process(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def scales(job: Job, usual: int, folder: Path) -> bool:
    """Prints the job's row."""
    sizes, small = (usual, 10 * usual), job.model(folder)
    paths = [small if job.work else windowed(folder, size) for size in sizes]
    for path in paths:
        skerry.load(path, threads=1).close()  # compiles its kernels
    (seconds, peak), (more_seconds, higher_peak) = (
        in_own_process(measure, job, size, path, small) for size, path in zip(sizes, paths, strict=True)
    )
    times = f"{1e6 * seconds / usual:.1f} | {1e5 * more_seconds / usual:.1f}"
    memory = f"{peak / 1024 / usual:.1f} | {higher_peak / 10240 / usual:.1f}"
    print(f"| {job.name} | {job.unit} | {usual} | {times} | {memory} |", flush=True)
    return more_seconds <= 10 * MOST_GROWTH * seconds and higher_peak <= 10 * MOST_GROWTH * max(peak, NOISE_BYTES)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", metavar="WORD", default="", help="run the jobs whose names hold this, or `loads`")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every job's usual size")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SKERRY_CACHE"] = str(folder / "cache")  # a small `persist_cache` would empty the user's own
        print("| job | unit | units at 1x | µs a unit, 1x | at 10x | KiB a unit, 1x | at 10x |\n" + "|---" * 7 + "|")
        jobs = [job for job in JOBS if arguments.only in job.name]
        passed = [scales(job, round(job.usual * arguments.scale), folder) for job in jobs]
        if arguments.only in "loads":
            left = in_own_process(left_by_loads, windowed(folder))
            print(f"\n{LOADS} loads leave", ", ".join(f"{count:+,} {name}" for name, count in left.items()))
            passed.append(left.pop("bytes") <= NOISE_BYTES and left.pop("mappings") <= 4 and not any(left.values()))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
