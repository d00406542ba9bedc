"""Seconds that `skerry quantize --effort fast` and llama-quantize take, from launch to exit.

    python -m benchmarks.fast_quantizing model-bf16.gguf path/to/llama-quantize [Q4_0 Q4_K_M ...]

The two take turns, and the best run of each counts. Only Skerry waits for its file to reach the disk.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import argument_parser
from skerry.machine import default_threads


def seconds(command: list[str], out: Path) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    taken = time.perf_counter() - started
    out.unlink()
    return taken


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("llama_quantize")
    parser.add_argument("schemes", nargs="*", default=["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q3_K_S", "Q4_K_M"])
    parser.add_argument("--runs", type=int, default=2)
    arguments = parser.parse_args()

    print("| scheme | Skerry | llama-quantize | times as fast |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "model.gguf"
        for scheme in arguments.schemes:
            options = ["-o", str(out), "--scheme", scheme, "--effort", "fast"]
            commands = (
                [sys.executable, "-m", "skerry", "quantize", arguments.model, *options],
                [arguments.llama_quantize, arguments.model, str(out), scheme, str(default_threads())],
            )
            runs = [[seconds(command, out) for command in commands] for _ in range(arguments.runs)]
            ours, theirs = map(min, zip(*runs, strict=True))
            print(f"| {scheme} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
