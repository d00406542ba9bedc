"""Time Skerry beside llama.cpp on a GGUF file that is larger than the memory they are given. For Linux.

    python -m benchmarks.pool model.gguf path/to/llama-bench --memory 550MiB

Every timing is a new process that starts with the file out of the page cache, and the two take turns. The cap is a
control group, which counts cached pages as a container does. Figures are medians over the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks import argument_parser
from benchmarks.pool.limits import Outcome, control_group, run_cold
from skerry import SkerryError
from skerry.checkpoints import open_checkpoint
from skerry.cli.reports import show_table
from skerry.engine.arguments import byte_size
from skerry.machine import default_threads

STORY = "Write a story about a lighthouse keeper."
SKERRY = (sys.executable, "-m", "skerry")


@dataclass(frozen=True)
class Entrant:
    name: str
    command: tuple[object, ...]
    rate: Callable[[Outcome], float]  # tokens a second


def skerry_rate(outcome: Outcome) -> float:
    return json.loads(outcome.output)["timings"][0]["tokens_per_second"]


def peer_rate(outcome: Outcome) -> float:
    return json.loads(outcome.output)[0]["samples_ts"][0]


def entrants(arguments: argparse.Namespace, has_tokenizer: bool) -> dict[str, list[Entrant]]:
    """For each workload, Skerry and then llama.cpp with and without repacking, which copies weights out of the map."""
    ours = (arguments.model, "--memory", arguments.memory, "--threads", arguments.threads, "--device", "cpu")
    theirs = ("-m", arguments.model, "-t", arguments.threads, "-ngl", 0)
    workloads, length, tokens = {}, arguments.prompt, arguments.generate

    def whole_rate(outcome: Outcome) -> float:
        return tokens / outcome.seconds

    for name, prompt, generated in ((f"prompt of {length}", length, 0), (f"decoding {tokens}", 0, tokens)):
        bench = (*SKERRY, "bench", *ours, "--prompt", prompt, "--generate", generated, "--repeats", 1, "--json")
        peer = (arguments.peer, *theirs, "-p", prompt, "-n", generated, "-r", 1, "-o", "json", "--repack")
        workloads[name] = [Entrant("Skerry", bench, skerry_rate)]
        workloads[name] += [Entrant(f"llama.cpp --repack {on}", (*peer, on), peer_rate) for on in (0, 1)]
    if has_tokenizer and (completion := arguments.peer.with_name("llama-completion")).exists():
        run = (*SKERRY, "run", *ours, "--raw", STORY, "--max-tokens", tokens, "--temperature", 0)
        peer = (completion, *theirs, "-p", STORY, "-n", tokens, "--temp", 0, "-c", 256, "-no-cnv", "--no-warmup")
        workloads[f"launch to token {tokens}"] = [
            Entrant("Skerry", run, whole_rate),
            Entrant("llama.cpp --no-repack", (*peer, "--no-repack"), whole_rate),
            Entrant("llama.cpp --repack", (*peer, "--repack"), whole_rate),
        ]
    return workloads


def race(name: str, field: list[Entrant], files: list[Path], group: Path | None, rounds: int) -> list[str]:
    """A row of the table, with llama.cpp at its better setting."""
    outcomes: dict[Entrant, list[Outcome]] = defaultdict(list)
    for index in range(rounds):
        for entrant in list(field):
            outcome = run_cold(entrant.command, files, group)
            result = f"left out: {outcome.failure}" if outcome.failure else f"{entrant.rate(outcome):.1f} tokens/s"
            print(f"{name}, round {index + 1}: {entrant.name} {result}", file=sys.stderr, flush=True)
            if not outcome.failure:
                outcomes[entrant].append(outcome)
            elif entrant is field[0]:
                raise SkerryError(f"Skerry failed: {outcome.failure}")
            else:
                field.remove(entrant)
    rates = {entrant: statistics.median(map(entrant.rate, outcomes[entrant])) for entrant in field}
    read = {entrant: f"{statistics.median(o.read_bytes for o in outcomes[entrant]) / 2**30:.1f}" for entrant in field}
    ours, theirs = field[0], max(field[1:], key=rates.get, default=None)
    compared = [f"{rates[theirs]:.1f}", f"{rates[ours] / rates[theirs]:.2f}"] if theirs else ["-", "-"]
    peak = max(outcome.peak_bytes for outcome in outcomes[ours])
    return [name, f"{rates[ours]:.1f}", *compared, f"{peak / 2**20:.0f}", read[ours], read.get(theirs, "-")]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("peer", type=Path, metavar="llama-bench")
    parser.add_argument("--memory", default="550MiB")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--generate", type=int, default=32)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.peer.is_file() or min(arguments.rounds, arguments.prompt, arguments.generate) < 1:
        parser.error("give the path of llama-bench, and 1 or more for --rounds, --prompt and --generate")
    arguments.peer = arguments.peer.resolve()
    checkpoint = open_checkpoint(arguments.model)
    files = list({tensor.path for tensor in checkpoint.tensors.values()})
    workloads = entrants(arguments, "tokenizer.ggml.tokens" in checkpoint.metadata)
    for field in workloads.values():  # llama.cpp comes compiled, so Skerry's kernels are too
        subprocess.run([str(word) for word in field[0].command], capture_output=True)
    with ExitStack() as stack:
        try:
            group = stack.enter_context(control_group(byte_size("memory", arguments.memory)))
            cap = f"both in a control group of {arguments.memory}"
        except OSError as error:
            group = None
            cap = f"NO CAP could be set ({error}), so llama.cpp has all the memory and Skerry the page cache"
            print(cap, file=sys.stderr)
        rows = [race(name, field, files, group, arguments.rounds) for name, field in workloads.items()]
    print(f"{arguments.model.name}, {arguments.threads} threads, medians of {arguments.rounds} rounds; {cap}\n")
    heading = ["tokens/s", "Skerry", "llama.cpp", "ratio", "Skerry's peak MiB", "its GiB read", "llama.cpp's"]
    show_table([heading, *rows], left_columns=1)


if __name__ == "__main__":
    try:
        main()
    except SkerryError as error:
        sys.exit(f"Error: {error}")
