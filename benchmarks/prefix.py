"""Seconds to the first token after a prefix that is new, that is in memory, and that an earlier load left on disk.

    python -m benchmarks.prefix MODEL [--prefix 2000] [--suffix 16]

Each prompt is the prefix and then a suffix of its own. It exits with 1 unless a repeat is at least 10 times sooner.
"""

import random
import statistics
import sys
import time

import skerry
from benchmarks import argument_parser

WANTED_GAIN = 10


def first_token(model: skerry.Model, prefix: list[int], suffix: int) -> tuple[float, int]:
    """Seconds, and the tokens that came from the cache."""
    prompt = prefix + random.choices(range(model.vocabulary), k=suffix)
    started = time.perf_counter()
    done = model.generate(prompt, max_tokens=1)
    return time.perf_counter() - started, done.cached_tokens


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--prefix", type=int, default=2000)
    parser.add_argument("--suffix", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kv", default="f16")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--persist-cache", metavar="SIZE", help="also time the disk; this adds to Skerry's cache")
    arguments = parser.parse_args()

    def load(persist_cache: str | None) -> skerry.Model:
        model = skerry.load(arguments.model, kv=arguments.kv, threads=arguments.threads, persist_cache=persist_cache)
        model.generate([0] * 512, max_tokens=1, reuse_prefix=False)
        return model

    runs: dict[str, list[tuple[float, int]]] = {}

    def measure(name: str, model: skerry.Model, prefix: list[int]) -> None:
        runs.setdefault(name, []).append(first_token(model, prefix, arguments.suffix))

    with load(None) as model:
        # Unseeded, or an earlier run would have left these on the disk.
        prefixes = [random.choices(range(model.vocabulary), k=arguments.prefix) for _ in range(arguments.repeats)]
        for prefix in prefixes:
            measure("new", model, prefix)
            measure("from memory", model, prefix)
    for name in ("new, and saved", "from disk") if arguments.persist_cache else ():
        with load(arguments.persist_cache) as model:
            for prefix in prefixes:
                measure(name, model, prefix)

    seconds = {name: statistics.median(time for time, _ in timings) for name, timings in runs.items()}
    print("| prefix | cached tokens | seconds | times sooner |\n|---|---|---|---|")
    for name, median in seconds.items():
        print(f"| {name} | {min(cached for _, cached in runs[name])} | {median:.3f} | {seconds['new'] / median:.1f} |")
    sys.exit(seconds["new"] < WANTED_GAIN * seconds["from memory"])


if __name__ == "__main__":
    main()
