"""Time Skerry beside llama.cpp and its forks, on one GGUF file with the same threads.

    python -m benchmarks.speed model.gguf path/to/llama-bench [more/llama-bench ...] [--json out.json] [--chart out.png]

Each peer's settings are searched on short trials. Then each round times Skerry and each peer, so a noisy machine
affects all alike. Figures are medians over the rounds. Decoding is timed without speculation.
"""

import argparse
import json
import statistics
import sys
from dataclasses import asdict, replace
from pathlib import Path

import skerry
from benchmarks import argument_parser
from benchmarks.speed.overheads import SAMPLINGS, sampling_row, start_up_rows
from benchmarks.speed.peers import Peer
from benchmarks.speed.race import Race, Row, log, median_rate
from skerry.api.inspection import Inspection, inspect
from skerry.api.measuring.benchmarking import Workload, check_length
from skerry.backends.cpu.ceilings import Ceilings, MemoryProbe, measure_ceilings
from skerry.backends.cpu.vector import best_instruction_set
from skerry.checkpoints import open_checkpoint
from skerry.cli.reports import show_table
from skerry.progress import counted

ROWS = {
    "short-prompt": Row("prompt of 29", Workload("prompt", 29)),
    "prompt": Row("prompt of 512", Workload("prompt", 512)),
    "long-prompt": Row("prompt of 4096", Workload("prompt", 4096)),
    "decode": Row("decoding", Workload("generate", 128)),
    "batch": Row("16 sequences", Workload("generate", 32, batch=16)),
    "deep-decode": Row("decoding at depth 4096", Workload("generate", 64, depth=4096)),
    "deep-decode-q8": Row("decoding at depth 4096, q8 cache", Workload("generate", 64, depth=4096), "q8"),
    "deepest-decode": Row("decoding at depth 32,768", Workload("generate", 16, depth=32768)),
    "deepest-decode-q8": Row("decoding at depth 32,768, q8 cache", Workload("generate", 16, depth=32768), "q8"),
}
USUAL = [name for name in ROWS if not name.startswith("deepest")]  # a peer takes many minutes to fill those caches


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


def row_result(race: Race, model: skerry.Model, row: Row, facts: Inspection, ceilings: Ceilings) -> dict:
    ours, theirs = race.run(model, row)
    reads = statistics.median(sample.memory_ceiling for sample in ours)
    return {
        "title": row.title,
        **asdict(row.workload),
        "kv": row.kv,
        "tokens_per_second": median_rate(ours),
        "samples": [sample._asdict() for sample in ours],
        "memory_ceiling": reads,
        "limit": limit(row.workload, facts, replace(ceilings, memory_bytes_per_second=reads)),
        "peers": {
            name: {
                "tokens_per_second": median_rate(samples),
                "ratio": median_rate(ours) / median_rate(samples),
                "flags": " ".join(flags),
                "samples": [sample._asdict() for sample in samples],
            }
            for name, (flags, samples) in theirs.items()
        },
    }


def measure(arguments: argparse.Namespace) -> dict:
    path, wanted = arguments.model, {name: row for name, row in ROWS.items() if name in arguments.workloads}
    plain = inspect(path, threads=arguments.threads)
    longest, threads = max(row.workload.length for row in wanted.values()), plain.threads
    check_length(Workload("prompt", longest - 1), plain.context)
    peers = [Peer.at(bench.resolve(), path, threads) for bench in arguments.peers]
    if len({peer.name for peer in peers}) < len(peers):
        peers = [replace(peer, name=f"{peer.name} #{number}") for number, peer in enumerate(peers, 1)]
    overheads, rows = [], {}
    if arguments.start_up and open_checkpoint(path).metadata.get("tokenizer.chat_template"):  # a random model has none
        log("timing start-up")
        overheads += start_up_rows(path, threads, arguments.rounds)
    ceilings = measure_ceilings(threads)
    race = Race(peers, MemoryProbe(threads), arguments.rounds)
    for kv in sorted({row.kv for row in wanted.values()}):
        facts = inspect(path, threads=threads, kv=kv)
        with skerry.load(path, threads=threads, kv=kv, prefix_cache=2 * longest * facts.cache_bytes_per_token) as model:
            rows |= {
                name: row_result(race, model, row, facts, ceilings) for name, row in wanted.items() if row.kv == kv
            }
            if kv == "f16":
                overheads += [sampling_row(model, name) for name in SAMPLINGS]
    ratios = {
        peer.name: [row["peers"][peer.name]["ratio"] for row in rows.values() if peer.name in row["peers"]]
        for peer in peers
    }
    return {
        "model": path.name,
        "threads": threads,
        "instruction_set": best_instruction_set().name,
        "rounds": arguments.rounds,
        "ceilings": asdict(ceilings),
        "rows": {name: rows[name] for name in wanted},
        "geometric_means": {name: statistics.geometric_mean(own) for name, own in ratios.items() if own},
        "overheads": dict(overheads),
    }


def show(result: dict) -> None:
    means = result["geometric_means"]
    table = [["tokens/s", "Skerry", *(cell for name in means for cell in (name, "ratio")), "limit", "reached", "GB/s"]]
    for row in result["rows"].values():
        cells = [row["title"], f"{row['tokens_per_second']:.1f}"]
        for peer in map(row["peers"].get, means):
            cells += [f"{peer['tokens_per_second']:.1f}", f"{peer['ratio']:.2f}"] if peer else ["-", "-"]
        reached = row["tokens_per_second"] / row["limit"]
        table.append([*cells, f"{row['limit']:.0f}", f"{reached:.0%}", f"{row['memory_ceiling'] / 1e9:.0f}"])
    if means:
        table.append(["geometric mean", "", *(c for mean in means.values() for c in ("", f"{mean:.2f}")), "", "", ""])
    print(f"{result['model']}, {counted(result['threads'], 'thread')}, medians of {result['rounds']} rounds\n")
    show_table(table, left_columns=1)
    print()
    multiplying = f"{result['ceilings']['multiply_adds_per_second'] / 1e9:.0f} G/s, on bytes"
    show_table([("multiply-add ceiling", multiplying), *result["overheads"].items()])


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("peers", type=Path, nargs="*", metavar="llama-bench", help="any number of paths")
    parser.add_argument(
        "--workloads", default=",".join(USUAL), help=f"all, or some of {', '.join(ROWS)}. Default: all but the deepest"
    )
    parser.add_argument("--threads", type=int, help="default: the physical cores")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--start-up", action=argparse.BooleanOptionalAction, default=True, help="time launches too")
    parser.add_argument("--json", type=Path, help="write every sample and setting here")
    parser.add_argument("--chart", type=Path, help="a .png or .svg file. benchmarks.speed.chart draws it from JSON")
    arguments = parser.parse_args()
    arguments.workloads = list(ROWS) if arguments.workloads == "all" else arguments.workloads.split(",")
    if unknown := set(arguments.workloads) - set(ROWS):
        parser.error(f"no workload is called {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    if missing := [str(path) for path in (arguments.model, *arguments.peers) if not path.is_file()]:
        parser.error(f"not a file: {', '.join(missing)}")
    if missing := [str(path.parent) for path in (arguments.json, arguments.chart) if path and not path.parent.is_dir()]:
        parser.error(f"not a folder: {', '.join(missing)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    result = measure(arguments)
    show(result)
    if arguments.json:
        arguments.json.write_text(json.dumps(result, indent=1) + "\n")
    if arguments.chart:
        from benchmarks.speed.chart import draw  # only now, since matplotlib would count towards a launch's peak memory

        draw(result).savefig(arguments.chart)


if __name__ == "__main__":
    try:
        main()
    except skerry.SkerryError as error:
        sys.exit(f"Error: {error}")
