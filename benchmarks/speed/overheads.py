"""What Skerry costs beside its steps: start-up, memory and sampling."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import skerry
from skerry.engine import Sampler
from skerry.progress import size_text

SAMPLINGS = {
    "greedy": {"temperature": 0},
    "temperature 1": {"temperature": 1},
    "every stage, flat": {"temperature": 100, "top_k": 20000, "top_p": 0.5, "min_p": 0.01, "repetition_penalty": 1.1},
}
QUESTION = "What is the capital of France?"


def launch(model: Path, threads: int, prompt: str, cache: str | None = None) -> tuple[float, int]:
    """Seconds from starting `skerry run` to its first output, and its peak memory in bytes."""
    command = [sys.executable, "-m", "skerry", "run", model, prompt, "--threads", str(threads), "--max-tokens", "16"]
    environment = os.environ | ({"SKERRY_CACHE": cache} if cache else {})
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment) as process:
        output = process.stdout.read(1)
        seconds = time.perf_counter() - started
        output += process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output.decode(errors="replace"))
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def start_up_rows(model: Path, threads: int, rounds: int) -> list[tuple[str, str]]:
    """Run this before loading a model here, because a child's peak memory starts from its parent's."""
    _, peak = launch(model, threads, " ".join([QUESTION] * 75))  # also warms the page cache and the kernels'
    warm = statistics.median(launch(model, threads, QUESTION)[0] for _ in range(rounds))
    with tempfile.TemporaryDirectory() as empty:
        cold, _ = launch(model, threads, QUESTION, empty)
    size = model.stat().st_size
    return [
        ("launch to first token", f"{warm:.2f} s"),
        ("  with no kernels cached", f"{cold:.2f} s"),
        (
            "peak memory, 500-token prompt",
            f"{size_text(peak)}: the file's {size_text(size)} {(peak - size) / 2**20:+.0f} MiB",
        ),
    ]


def sampling_row(model: skerry.Model, name: str) -> tuple[str, str]:
    """Timed inside real steps, which leave the processor's caches cold."""
    choose, ends, costs = Sampler.choose, [], []

    def timed(*arguments):
        started = time.perf_counter()
        token = choose(*arguments)
        ends.append(time.perf_counter())
        costs.append(ends[-1] - started)
        return token

    with mock.patch.object(Sampler, "choose", timed):
        model.generate([0], max_tokens=64, ignore_eos=True, speculate=False, seed=0, **SAMPLINGS[name])
    cost, step = statistics.median(costs), (ends[-1] - ends[0]) / (len(ends) - 1)
    return f"sampling, {name}", f"{cost * 1e6:.0f} µs, {cost / step:.1%} of a step"
