"""Mean KL divergence of the quantized caches from the float16 cache, and the bytes that each takes for a token.

    python -m benchmarks.kv_accuracy MODEL text.txt [more.txt ...]

Each text is cut into windows of 1500 tokens. The second half of each is scored, and so is its first page.
"""

from pathlib import Path

import numpy as np

import skerry
from benchmarks import argument_parser
from skerry.api.inspection import inspect

WINDOW = 1500
SCORED = {"750 to 1500": slice(750, WINDOW), "0 to 64": slice(64)}


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    expected = log_probabilities(reference)
    return float((np.exp(expected) * (expected - log_probabilities(logits))).sum(-1).mean())


def predictions(model: skerry.Model, window: list[int]) -> list[np.ndarray]:
    logits = model.logits(window)
    return [logits[positions].copy() for positions in SCORED.values()]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=2, help="of each text")
    arguments = parser.parse_args()

    with skerry.load(arguments.model, context=WINDOW) as model:
        windows = {}
        for text in arguments.texts:
            ids = model.encode(text.read_text("utf-8-sig"))
            if not (count := min(arguments.windows, len(ids) // WINDOW)):
                parser.error(f"{text} has {len(ids)} tokens, and a window takes {WINDOW}.")
            windows[text] = [ids[number * WINDOW : (number + 1) * WINDOW] for number in range(count)]
        references = {text: [predictions(model, window) for window in own] for text, own in windows.items()}

    print("| cache | bytes a token | text |", " | ".join(SCORED), "|\n|---|---|---|" + "---|" * len(SCORED))
    for kv in ("q8", "q4"):
        size = inspect(arguments.model, kv=kv).cache_bytes_per_token
        with skerry.load(arguments.model, context=WINDOW, kv=kv) as model:
            for text, own in windows.items():
                pairs = zip(references[text], own, strict=True)
                found = [list(map(divergence, reference, predictions(model, window))) for reference, window in pairs]
                means = " | ".join(f"{mean:.4f}" for mean in np.mean(found, 0))
                print(f"| {kv} | {size} | {text.name} | {means} |", flush=True)


if __name__ == "__main__":
    main()
