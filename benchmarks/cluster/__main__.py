"""What a hop costs, and what a second node gains, with one-thread Ray nodes on loopback. It needs two idle cores.

    python -m benchmarks.cluster model.gguf

One process, one node and two nodes take turns, and the figures are medians. Sampling is included, and nothing is
drafted or taken from the prefix cache.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

import skerry
from benchmarks import argument_parser
from benchmarks.cluster.nodes import LoopbackCluster

SEQUENCES = 16


def seconds(model, sequences, prompt, answer, seed):
    rng = random.Random(seed)
    prompts = [[rng.randrange(model.vocabulary) for _ in range(prompt)] for _ in range(sequences)]
    options = {"temperature": 1, "seed": seed, "ignore_eos": True, "reuse_prefix": False, "speculate": False}
    started = time.perf_counter()
    model.generate_batch(prompts, max_tokens=answer, **options)
    return time.perf_counter() - started


def medians(models, rounds, *workload):
    times = [[seconds(model, *workload, seed) for model in models] for seed in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def report(models, rounds, prompt, answer):
    medians(models, 1, SEQUENCES, 8, 4)
    process, one, two = (1000 * each / answer for each in medians(models, 3 * rounds, 1, 1, answer))
    print(f"ms a token, one sequence: one process {process:.2f}, one node {one:.2f}, two nodes {two:.2f}")
    print(f"  the way to the first node and back adds {one - process:.2f} ms, and the hop {two - one:.2f} ms\n")
    print("| tokens a second | one process | one node | two nodes | two nodes over one |\n|---|---|---|---|---|")
    for name, sequences, given, made in (
        (f"{SEQUENCES} requests of {prompt} + {answer} tokens", SEQUENCES, prompt, answer),
        (f"{SEQUENCES} sequences, decoding only", SEQUENCES, 1, answer),
        (f"one prompt of {4 * prompt}", 1, 4 * prompt, 1),
    ):
        rates = [sequences * (given + made - 1) / each for each in medians(models, rounds, sequences, given, made)]
        print(f"| {name} | {' | '.join(f'{rate:,.0f}' for rate in rates)} | {rates[2] / rates[1]:.2f} |", flush=True)
    whole, half = (medians(models[:1], rounds, count, 1, answer)[0] for count in (SEQUENCES, SEQUENCES // 2))
    print(f"\nTwo batches of {SEQUENCES // 2} each read the experts, which caps decoding's gain at {whole / half:.2f}.")


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--generate", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with LoopbackCluster() as nodes:
        nodes.start("a")
        nodes.start("b")
        rules = Path(nodes.enter_context(tempfile.TemporaryDirectory()), "one-node.yaml")
        rules.write_text("- {match: {}, node: a}")
        context = 4 * arguments.prompt + arguments.generate
        models = [
            nodes.enter_context(skerry.load(arguments.model, threads=1, device="cpu", context=context, **options))
            for options in ({}, {"cluster": nodes.address, "rules": rules}, {"cluster": nodes.address})
        ]
        for stage in models[2].placement.stages:
            print(f"{stage.device.name} has {len(stage.positions)} of the embedding, the layers and the head")
        report(models, arguments.rounds, arguments.prompt, arguments.generate)


if __name__ == "__main__":
    main()
