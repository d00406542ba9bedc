"""Time Skerry beside llama.cpp and its forks, on one GGUF file with the same threads.

    python benchmarks/speed.py model.gguf path/to/llama-bench [more/llama-bench ...] [--workloads all]

Each round times Skerry and then each peer, so a noisy machine affects all alike. Figures are medians over the rounds.
Decoding is timed without speculation, which speculation.py reports.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import astuple, replace
from pathlib import Path
from unittest import mock

from speed_peers import Peer, PeerError, repetitions

import skerry
from skerry.api.benchmarking import Workload, tokens_per_second, warm_up
from skerry.api.capacity import size_text
from skerry.api.inspection import Inspection, inspect
from skerry.backends.cpu.ceilings import Ceilings, measure_ceilings
from skerry.checkpoints import open_checkpoint
from skerry.cli.reports import show_table
from skerry.engine import Sampler

WORKLOADS = {
    "prompt": Workload("prompt", 512),
    "decode": Workload("generate", 128),
    "short-prompt": Workload("prompt", 29),
    "long-prompt": Workload("prompt", 4096),
    "deep-decode": Workload("generate", 64, depth=4096),
    "batch": Workload("generate", 64, batch=16),
}
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "temperature 1": {"temperature": 1},
    "every stage, flat": {"temperature": 100, "top_k": 20000, "top_p": 0.5, "min_p": 0.01, "repetition_penalty": 1.1},
}
SETTLING_SECONDS = 0.2  # for Skerry's threads to stop spinning and sleep
QUESTION = "What is the capital of France?"


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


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


def limit(workload: Workload, facts: Inspection, ceilings: Ceilings) -> float:
    """Tokens a second that the weights' multiply-adds allow, and for one decoding sequence its reads too."""
    multiply_adds = facts.active_parameters
    if workload.kind == "prompt":  # only the last token needs the head
        multiply_adds -= facts.vocabulary * facts.hidden_size
    by_arithmetic = ceilings.multiply_adds_per_second / multiply_adds
    if workload.kind == "prompt" or workload.batch > 1:
        return by_arithmetic
    read = facts.bytes_read_per_token + (workload.depth + workload.tokens / 2) * facts.cache_bytes_per_token
    return min(by_arithmetic, ceilings.memory_bytes_per_second / read)


def race(model: skerry.Model, peers: list[Peer], name: str, rounds: int) -> tuple[float, dict[Peer, float]]:
    """Median tokens a second of Skerry, and of each peer that can run the workload, at its best setting."""
    workload, entrants = WORKLOADS[name], []
    warm_up(model, workload)
    time.sleep(SETTLING_SECONDS)
    for peer in peers:
        log(f"{name}: finding the best setting of {peer.name}")
        try:
            entrants += [(peer, flags) for flags in peer.best_settings(workload)]
        except PeerError as error:
            log(f"{name}: left out {peer.name}: {error}")
    ours, theirs = [], defaultdict(list)
    for index in range(rounds):
        ours.append([tokens_per_second(model, workload, seed=2 * index + i) for i in range(repetitions(workload))][-1])
        log(f"{name}, round {index + 1}: Skerry {ours[-1]:.1f}")
        time.sleep(SETTLING_SECONDS)
        for peer, flags in entrants:
            theirs[peer, flags].append(peer.tokens_per_second(workload, flags))
            log(f"{name}, round {index + 1}: {peer.name} {theirs[peer, flags][-1]:.1f} with {' '.join(flags)}")
    best: dict[Peer, float] = {}
    for (peer, _), rates in theirs.items():
        best[peer] = max(best.get(peer, 0), statistics.median(rates))
    return statistics.median(ours), best


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("peers", type=Path, nargs="*", metavar="llama-bench", help="any number of paths")
    parser.add_argument("--workloads", default="prompt,decode", help=f"all, or some of {','.join(WORKLOADS)}")
    parser.add_argument("--threads", type=int, help="default: the physical cores")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    arguments.workloads = list(WORKLOADS) if arguments.workloads == "all" else arguments.workloads.split(",")
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if missing := [str(path) for path in (arguments.model, *arguments.peers) if not path.is_file()]:
        parser.error(f"not a file: {', '.join(missing)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    facts = inspect(arguments.model, threads=arguments.threads)
    peers = [Peer.at(path.resolve(), arguments.model, facts.threads) for path in arguments.peers]
    if len({peer.name for peer in peers}) < len(peers):
        peers = [replace(peer, name=f"{peer.name} #{number}") for number, peer in enumerate(peers, 1)]
    start_up = []
    if open_checkpoint(arguments.model).metadata.get("tokenizer.chat_template"):  # a random model has none
        log("timing start-up")
        start_up = start_up_rows(arguments.model, facts.threads, arguments.rounds)
    before = measure_ceilings(facts.threads)
    table = [["tokens/s", "Skerry", *(cell for peer in peers for cell in (peer.name, "ratio")), "limit", "reached"]]
    with skerry.load(arguments.model, threads=facts.threads) as model:
        results = {name: race(model, peers, name, arguments.rounds) for name in arguments.workloads}
        sampling = [sampling_row(model, name) for name in SAMPLINGS]
    # A neighbour can only lower a ceiling, so the better of two distant readings is the truer.
    ceilings = Ceilings(*map(max, astuple(before), astuple(measure_ceilings(facts.threads))))
    for name, (ours, theirs) in results.items():
        row, most = [name, f"{ours:.1f}"], limit(WORKLOADS[name], facts, ceilings)
        for peer in peers:
            row += [f"{theirs[peer]:.1f}", f"{ours / theirs[peer]:.2f}"] if peer in theirs else ["-", "-"]
        table.append([*row, f"{most:.0f}", f"{ours / most:.0%}"])
    print(f"{arguments.model.name}, {facts.threads} threads, medians of {arguments.rounds} rounds\n")
    show_table(table, left_columns=1)
    print()
    machine = [
        ("memory ceiling", f"{ceilings.memory_bytes_per_second / 1e9:.1f} GB/s"),
        ("multiply-add ceiling", f"{ceilings.multiply_adds_per_second / 1e9:.0f} G/s, on bytes"),
    ]
    show_table(machine + start_up + sampling)


if __name__ == "__main__":
    try:
        main()
    except (skerry.SkerryError, PeerError) as error:
        sys.exit(f"Error: {error}")
