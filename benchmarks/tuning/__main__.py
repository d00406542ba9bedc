"""`--effort tuned` against auto-round: time, and KL divergence from the source on texts that neither has seen.

    python -m benchmarks.tuning MODEL path/to/auto-round WORK_FOLDER text.txt [text.txt ...]

MODEL is a Hugging Face folder, which is cut to its first layers. Both programs get the same samples of Skerry's
calibration text, the same threads and the same allocator. A run that WORK_FOLDER already holds is not repeated: delete
its .json file to run it again.
"""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks import argument_parser
from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.checkpoints import open_checkpoint
from skerry.disk_cache import cache_folder
from skerry.executor import Chunk
from skerry.machine import default_threads
from skerry.models import build_model
from skerry.quantization.corpus import calibration_tokens
from skerry.text import load_text

WINDOWS = 16  # of each text
# With these, and compiled, a step of auto-round takes less than half as long on a CPU. It then holds about 6 GiB.
ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
}


def cut_model(source: Path, folder: Path, layers: int) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    folder.chmod(0o755)
    config = json.loads((source / "config.json").read_text("utf-8"))
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    tensors = {}
    for path in source.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            numbered = ((name, re.search(r"\.layers\.(\d+)\.", name)) for name in list(file.keys()))
            tensors |= {name: file.get_tensor(name) for name, layer in numbered if not layer or int(layer[1]) < layers}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_samples(model: Path, path: Path, count: int, length: int) -> None:
    """auto-round drops a text that is shorter than `length`, and cuts a longer one."""
    checkpoint = open_checkpoint(model)
    text, vocabulary = load_text(checkpoint), build_model(checkpoint).decoder.vocabulary
    tokenizer = text.require_tokenizer()
    texts = map(tokenizer.decode, calibration_tokens(text, vocabulary, length, None, 2 * count * length, seed=0))
    exact = [text for text in texts if len(tokenizer.encode(text)) == length]
    if len(exact) < count:
        raise SystemExit(f"The calibration text gives only {len(exact)} samples.")
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in exact[:count]))


def timed(command: list[object], output: Path, threads: int) -> dict[str, float]:
    record = output.with_suffix(".json")
    if not record.exists():
        shutil.rmtree(output, ignore_errors=True)
        cache = output.with_suffix(".cache")  # so that no run finds another's statistics
        shutil.rmtree(cache, ignore_errors=True)
        cache.mkdir()
        (cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
        (cache / "kernels").symlink_to(cache_folder() / "kernels")
        settings = ALLOCATOR | {"OMP_NUM_THREADS": str(threads), "HF_HUB_OFFLINE": "1", "SKERRY_CACHE": str(cache)}
        started, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
        with output.with_suffix(".log").open("w") as log:
            subprocess.run(list(map(str, command)), check=True, stdout=log, stderr=log, env=os.environ | settings)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        shutil.rmtree(cache)
        record.write_text(json.dumps({"wall": time.monotonic() - started, "cpu": cpu}))
    return json.loads(record.read_text())


def log_probabilities(model: Path, windows: list[list[int]]) -> Iterator[torch.Tensor]:
    """In float32 throughout, so that only the weights differ."""
    decoder, weights = build_model(open_checkpoint(model)).decoder, TorchWeights()
    for weight in decoder.weights:
        weights.substitute(weight, torch.from_numpy(weight.floats()))
    for window in windows:
        yield decoder.forward(TorchOps(weights, [Chunk(window, 0, (), len(window))])).log_softmax(-1)


def divergences(source: Path, models: list[Path], texts: list[Path], length: int) -> torch.Tensor:
    """[models, texts]"""
    tokenizer, windows = load_text(open_checkpoint(source)).require_tokenizer(), []
    for text in texts:
        ids = tokenizer.encode(text.read_text("utf-8-sig"))
        windows += [ids[(len(ids) - length) * index // WINDOWS :][:length] for index in range(WINDOWS)]
    references = list(log_probabilities(source, windows))

    def of(model: Path) -> list[float]:
        pairs = zip(references, log_probabilities(model, windows), strict=True)
        return [float((reference.exp() * (reference - other)).sum(-1).mean()) for reference, other in pairs]

    return torch.tensor(list(map(of, models))).view(len(models), len(texts), WINDOWS).mean(-1)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("auto_round", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--schemes", nargs="+", default=["W4A16", "W2A16"])
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--threads", type=int, default=default_threads())
    given = parser.parse_args()

    model, samples = given.work / "model", given.work / "samples.jsonl"
    if not samples.exists():
        cut_model(given.model, model, given.layers)
        write_samples(model, samples, given.samples, given.length)
    runs = []
    for scheme in given.schemes:
        output = given.work / f"auto-round-{scheme}"
        command = [given.auto_round, "--model", model, "--scheme", scheme, "--group_size", 128, "--dataset", samples]
        command += ["--iters", 200, "--nsamples", given.samples, "--seqlen", given.length, "--device_map", "cpu"]
        theirs = timed([*command, "--enable_torch_compile", "--output_dir", output], output, given.threads)
        runs.append((scheme, "auto-round", next(output.rglob("config.json")).parent, theirs, theirs))
        for effort in ("calibrated", "tuned"):
            output = given.work / f"{effort}-{scheme}"
            command = [sys.executable, "-m", "skerry", "quantize", model, "-o", output, "--scheme", scheme]
            command += ["--group-size", 128, "--format", "gptq", "--effort", effort, "--calibration", samples]
            ours = timed([*command, "--device", "cpu", "--threads", given.threads], output, given.threads)
            runs.append((scheme, f"Skerry {effort}", output, ours, theirs))

    torch.set_num_threads(given.threads)
    results = divergences(model, [run[2] for run in runs], given.texts, given.length)
    columns = [
        "scheme",
        "method",
        "wall s",
        "CPU s",
        "CPU share",
        *(f"KL, {text.stem}" for text in given.texts),
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for (scheme, method, _, own, theirs), result in zip(runs, results.tolist(), strict=True):
        times = f"{own['wall']:.0f} | {own['cpu']:.0f} | {own['cpu'] / theirs['cpu']:.2f}"
        print(f"| {scheme} | {method} | {times} | {' | '.join(f'{value:.5f}' for value in result)} |")


if __name__ == "__main__":
    main()
