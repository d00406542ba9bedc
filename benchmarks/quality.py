"""Skerry's GGUF files against llama.cpp's with an importance matrix, at equal sizes, all judged by llama-perplexity.

    python -m benchmarks.quality model-bf16.gguf path/to/llama.cpp/bin work/ --peer-text train.txt --texts a.txt b.txt

Results stay in the work folder, and what is already there is not made again.
"""

import json
import re
import subprocess
import time
from functools import partial
from pathlib import Path

import skerry
from benchmarks import argument_parser
from skerry.api.measuring.plotting import Point, plot_divergence
from skerry.machine import default_threads

PEER, PLAIN, HAND = "llama.cpp with an importance matrix", "llama.cpp", "the same, with a hand-picked mix"
HAND_TYPES = ["--tensor-type", "attn_=q8_0", "--tensor-type", "_exps=q4_k"]
WINDOW = 512


class Bench:
    def __init__(self, options):
        self.options, self.work = options, options.work
        self.work.mkdir(exist_ok=True)

    def tool(self, name, *arguments):
        done = subprocess.run([self.options.tools / name, *map(str, arguments)], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{name} failed:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr

    def once(self, name, make):
        """The file of that name, which `make(path)` writes if it is not there."""
        path = self.work / name
        if not path.exists():
            make(self.work / f"partial-{name}")
            (self.work / f"partial-{name}").rename(path)
        return path

    def read(self, model, text, chunks):
        return "-m", model, "-f", text, "-c", WINDOW, "--chunks", chunks, "-t", self.options.threads

    def gather_importance(self, out):
        options = self.options
        self.tool(
            "llama-imatrix", *self.read(options.model, options.peer_text, options.peer_windows), "--no-ppl", "-o", out
        )

    def peer_file(self, series, scheme, out):
        importance = [] if series == PLAIN else ["--imatrix", self.once("importance.gguf", self.gather_importance)]
        types = HAND_TYPES if series == HAND else []
        self.tool("llama-quantize", *importance, *types, self.options.model, out, scheme, self.options.threads)

    def own_file(self, effort, size, out):
        wanted = {"scheme": size} if isinstance(size, str) else {"size": size}
        skerry.quantize(self.options.model, out, effort=effort, threads=self.options.threads, force=True, **wanted)

    def divergence(self, model, text):
        read = partial(self.read, text=text, chunks=self.options.windows)
        base = self.once(
            f"{text.stem}.{self.options.windows}.logits",
            lambda out: self.tool("llama-perplexity", *read(self.options.model), "--kl-divergence-base", out),
        )
        report = self.tool("llama-perplexity", *read(model), "--kl-divergence-base", base, "--kl-divergence")
        return float(re.search(r"Mean\s+KLD:\s+([0-9.]+)", report)[1])

    def judged(self, series, scheme, make):
        name = re.sub(r"\W+", "-", f"{series} {scheme}")

        def judge(out):
            model = self.once(f"{name}.gguf", make)
            divergences = {text.stem: self.divergence(model, text) for text in self.options.texts}
            out.write_text(json.dumps({"size": model.stat().st_size, "divergences": divergences}))
            model.unlink()

        row = {"series": series, "scheme": scheme, **json.loads(self.once(f"{name}.json", judge).read_text())}
        figures = " | ".join(f"{value:.4f}" for value in row["divergences"].values())
        print(f"| {scheme} | {series} | {row['size'] / 2**20:.1f} | {figures} |", flush=True)
        return row


def compare(bench, options):
    print(f"| size of | file | MiB | {' | '.join(text.stem for text in options.texts)} |")
    rows = []
    for scheme in options.schemes:
        peer = bench.judged(PEER, scheme, partial(bench.peer_file, PEER, scheme))
        rows.append(peer)
        is_first = scheme == options.schemes[0]
        for series in [PLAIN] * ("fast" in options.efforts) + [HAND] * options.hand_picked if is_first else ():
            rows.append(bench.judged(series, scheme, partial(bench.peer_file, series, scheme)))
        for effort in options.efforts if is_first else [effort for effort in options.efforts if effort == "calibrated"]:
            size = scheme if effort == "fast" else peer["size"]
            rows.append(bench.judged(f"Skerry, {effort}", scheme, partial(bench.own_file, effort, size)))
    return rows


def plot(rows, options):
    series = {}
    for row in sorted(rows, key=lambda row: row["size"]):
        mean = sum(row["divergences"].values()) / len(row["divergences"])
        if row["series"] in (PEER, "Skerry, calibrated", "Skerry, tuned"):
            series.setdefault(row["series"], []).append(
                Point(row["size"], mean, row["scheme"] * (row["series"] == PEER))
            )
    subtitle = f"{options.title}, by llama-perplexity; the mean of {len(options.texts)} held-out texts"
    plot_divergence(dict(sorted(series.items())), options.plot, "Divergence against size", subtitle, force=True)


def race(bench, options):
    """Both calibrate on the same tokens. Run it with an empty SKERRY_CACHE, or kept statistics will be used."""
    scheme, out, started = options.schemes[0], bench.work / "timed.gguf", time.monotonic()
    bench.gather_importance(bench.work / "importance.gguf")
    bench.peer_file(PEER, scheme, out)
    print(f"llama-imatrix and llama-quantize: {time.monotonic() - started:.0f} s")
    text = {"calibration": options.peer_text, "calibration_tokens": WINDOW * options.peer_windows}
    for what, size in (("Skerry", out.stat().st_size), ("and a second size", out.stat().st_size * 9 // 10)):
        summary = skerry.quantize(options.model, out, size=size, threads=options.threads, force=True, **text)
        print(f"{what}: {summary.seconds:.0f} s")
    out.unlink()


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("model", type=Path, help="an unquantized GGUF file")
    parser.add_argument("tools", type=Path, help="the folder with llama-imatrix, llama-quantize and llama-perplexity")
    parser.add_argument("work", type=Path)
    parser.add_argument("--peer-text", type=Path, required=True, help="for the importance matrix")
    parser.add_argument("--peer-windows", type=int, default=48)
    parser.add_argument("--texts", type=Path, nargs="+", default=[], help="that no calibration saw")
    parser.add_argument("--windows", type=int, default=12, help=f"of {WINDOW} tokens, whose second halves are judged")
    parser.add_argument("--schemes", nargs="+", default=["Q4_K_M", "IQ2_M", "Q2_K", "Q3_K_M", "Q5_K_M"])
    parser.add_argument("--efforts", nargs="*", default=["fast", "calibrated", "tuned"], help="at the first size")
    parser.add_argument("--hand-picked", action="store_true", help="also attention at Q8_0 with experts at Q4_K")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--title", default="The model")
    parser.add_argument("--time", action="store_true", help="only time both, on the peer's text")
    options = parser.parse_args()
    if options.time:
        return race(Bench(options), options)
    if not options.texts:
        parser.error("give --texts to judge on")
    rows = compare(Bench(options), options)
    if options.plot:
        plot(rows, options)


if __name__ == "__main__":
    main()
