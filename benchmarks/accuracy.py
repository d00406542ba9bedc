"""Mean KL divergence from transformers in float32: of Skerry unquantized, and of both engines on quantized files.

    python -m benchmarks.accuracy MODEL text.txt path/to/llama-perplexity [quantized.gguf ...]

MODEL is a hub id or a folder. As llama-perplexity does, it scores the second half of each window of the text.
"""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

import skerry
from benchmarks import argument_parser

WINDOW = 512
SCORED = slice(WINDOW // 2, WINDOW - 1)


def llama_cpp_predictions(tool: Path, file: Path, text: Path, count: int) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """The tokens of each window, and llama.cpp's log-probabilities for each, which it saves as 16-bit steps."""
    with tempfile.NamedTemporaryFile() as saved:
        options = ["-m", file, "-f", text, "-c", WINDOW, "--chunks", count, "--kl-divergence-base", saved.name]
        subprocess.run([tool, *map(str, options)], check=True, capture_output=True)
        _, vocabulary, count = np.fromfile(saved, np.int32, 3, offset=len("_logits_")).tolist()
        windows = np.fromfile(saved, np.int32, count * WINDOW).reshape(count, WINDOW)
        row = np.dtype([("step", "f4"), ("lowest", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
        rows = np.fromfile(saved, row).reshape(count, -1)
    return windows, (part["steps"][:, :vocabulary] * part["step"][:, None] + part["lowest"][:, None] for part in rows)


def divergence(references: list[torch.Tensor], predictions: Iterator[np.ndarray]) -> float:
    means = [
        (reference.exp() * (reference - torch.tensor(logits).log_softmax(-1))).sum(-1).mean()
        for reference, logits in zip(references, predictions, strict=True)
    ]
    return float(np.mean(means))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("llama_perplexity", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--windows", type=int, default=16)
    arguments = parser.parse_args()

    with skerry.load(arguments.model) as model:
        ids, opening = model.encode(arguments.text.read_text("utf-8-sig")), model.encode("")
    count = min(arguments.windows, len(ids) // WINDOW)
    windows = np.array(ids[: count * WINDOW]).reshape(count, WINDOW)
    windows[:, : len(opening)] = opening
    oracle = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    with torch.no_grad():
        references = [oracle(torch.tensor(window[None])).logits[0, SCORED].log_softmax(-1) for window in windows]
    del oracle

    def of_skerry(source: str | Path) -> float:
        with skerry.load(source) as model:
            return divergence(references, (model.logits(window)[SCORED] for window in windows))

    print(f"{count * len(references[0])} tokens\nunquantized: Skerry {of_skerry(arguments.model):.7f}")
    for file in arguments.files:
        tokens, predictions = llama_cpp_predictions(arguments.llama_perplexity, file, arguments.text, count)
        if not np.array_equal(tokens[:, len(opening) :], windows[:, len(opening) :]):
            raise SystemExit(f"llama.cpp reads {arguments.text} as other tokens than Skerry does.")
        ours, theirs = of_skerry(file), divergence(references, predictions)
        print(f"{file.name}: Skerry {ours:.5f}, llama.cpp {theirs:.5f}, ratio {ours / theirs:.3f}")


if __name__ == "__main__":
    main()
