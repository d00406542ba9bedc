"""Time decoding with and without speculation, on edits, quotations and free text.

    python -m benchmarks.speculation model.gguf [--temperature 0.7] [--together]

Each round times a prompt both ways, so a noisy machine affects both alike. It fails if an answer differs.
"""

import statistics
import sys
import time
from contextlib import closing

import skerry
from benchmarks import argument_parser
from benchmarks.speculation.prompts import PROMPTS
from skerry.cli.reports import show_table


def decode(model: skerry.Model, prompts: list[str], **options) -> tuple[list[list[int]], float]:
    """The answers, and their tokens a second from when the last of them begins."""
    streams = [model.stream_chat([{"role": "user", "content": prompt}], **options) for prompt in prompts]
    answers = {stream: [] for stream in streams}
    with closing(model.batch()) as batch:
        for stream in streams:
            batch.add(stream)

        def step() -> None:
            for stream, piece in batch.step():
                if isinstance(piece, skerry.SkerryError):
                    raise piece
                answers[stream].append(piece.token)

        while batch and not all(answers.values()):
            step()
        untimed, started = sum(map(len, answers.values())), time.perf_counter()
        while batch:
            step()
        return list(answers.values()), (sum(map(len, answers.values())) - untimed) / (time.perf_counter() - started)


def compare(model: skerry.Model, prompts: list[str], rounds: int, **options) -> list[object]:
    expected, _ = decode(model, prompts, speculate=False, **options)  # also warms up, and caches the prompts
    before, rates = model.statistics(), {False: [], True: []}
    for index in range(rounds):
        for speculate in (False, True) if index % 2 else (True, False):
            answers, rate = decode(model, prompts, speculate=speculate, **options)
            if answers != expected:
                sys.exit(f"An answer changed, with speculate={speculate}.")
            rates[speculate].append(rate)
    after = model.statistics()
    ratios = [fast / plain for plain, fast in zip(rates[False], rates[True], strict=True) if plain]
    return [
        sum(map(len, expected)),
        (after.drafted_tokens - before.drafted_tokens) // rounds,
        (after.accepted_tokens - before.accepted_tokens) // rounds,
        *(f"{statistics.median(own):.1f}" for own in rates.values()),
        f"{statistics.median(ratios):.3f}" if ratios else "-",
    ]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=384, help="the longest answer")
    parser.add_argument("--together", action="store_true", help="also time each kind's prompts as one batch")
    parser.add_argument("--threads", type=int, help="default: the physical cores")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    cases = [(kind, name, [prompt]) for kind, name, prompt in PROMPTS]
    if arguments.together:
        kinds = dict.fromkeys(kind for kind, _, _ in PROMPTS)
        cases += [(kind, "together", [prompt for own, _, prompt in PROMPTS if own == kind]) for kind in kinds]
    options = {"max_tokens": arguments.tokens, "temperature": arguments.temperature, "seed": 0}
    table = [["kind", "prompt", "tokens", "drafted", "accepted", "plain", "speculating", "ratio"]]
    with skerry.load(arguments.model, threads=arguments.threads) as model:
        for kind, name, prompts in cases:
            print(f"timing {kind}: {name}", file=sys.stderr, flush=True)
            table.append([kind, name, *compare(model, prompts, arguments.rounds, **options)])
    print(f"Tokens a second at temperature {arguments.temperature:g}, medians of {arguments.rounds} rounds\n")
    show_table(table)


if __name__ == "__main__":
    try:
        main()
    except skerry.SkerryError as error:
        sys.exit(f"Error: {error}")
