"""A model that is larger than the GPU memory it may use, beside the CPU alone and llama.cpp's --n-cpu-moe."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

import skerry
from benchmarks.speed.peers import Peer, PeerError
from skerry.api.measuring.benchmarking import Workload, benchmark
from skerry.api.sources import open_model
from skerry.layers.decoder import find
from skerry.layers.feedforward import RoutedExperts
from skerry.progress import size_text
from skerry.weights import Weight

_PEER_WORKING_BYTES = 1 << 30  # of the cap, for llama.cpp's compute buffers
_CAN_BE_FASTER = (("-ub", "512"), ("-ub", "2048"), ("-ub", "4096", "-b", "4096"))


def random_model(folder: Path) -> Path:
    """Qwen3-30B-A3B's shape as Q4_K_M, which takes 19 GB of disk."""
    path = folder / "qwen3-30b-a3b.gguf"
    subprocess.check_call([sys.executable, "-m", "benchmarks.random_model", "qwen3-30b-a3b", path, "--layers", "48"])
    return path


def cpu_layers(path: Path, cap: int, context: int) -> int:
    """The least --n-cpu-moe with which llama.cpp's weights and cache fit under the cap."""
    decoder = open_model(path).decoder

    def size(tree: object) -> int:
        return sum(weight.nbytes for weight in find(tree, Weight))

    needed = size((decoder.blocks, decoder.head)) + context * decoder.cache_bytes_per_token + _PEER_WORKING_BYTES
    for count, block in enumerate(decoder.blocks):
        if needed <= cap:
            return count
        needed -= size(tuple(layer.experts for layer in find(block, RoutedExperts)))
    return len(decoder.blocks)


def time_peer(peer: Peer, workload: Workload, layers: int) -> float:
    rates = [0.0]
    for flags in _CAN_BE_FASTER if workload.kind == "prompt" else [()]:
        try:
            rates.append(peer.tokens_per_second(workload, ("--n-cpu-moe", str(layers), "-fa", "on", *flags)))
        except PeerError as error:
            print(error, file=sys.stderr)
    return max(rates)


def time_hybrid(path: Path, device: str, cap: int, llama_bench: Path | None, long_prompt: int = 8192) -> None:
    """Random weights choose experts evenly, so knowing their usage gains nothing here."""
    targets = {
        Workload("generate", long_prompt // 64, long_prompt // 16): "1.5",
        Workload("prompt", long_prompt // 16): "",
        Workload("prompt", long_prompt): "5",
    }
    workloads, context, rates = list(targets), long_prompt + 64, {}
    for name in (device, "cpu"):
        if on_card := name.startswith("cuda"):
            torch.cuda.reset_peak_memory_stats(name)
        with skerry.load(path, device=name, gpu_memory=cap, context=context) as model:
            rates[name] = [timing.tokens_per_second for timing in benchmark(model, workloads, repeats=2).timings]
            threads = model.threads
            print(f"\n{model.device}, {threads} threads, steps of {model.placement.step_tokens} tokens")
            for choice in model.placement.choices:
                print(f"- {choice.part} {choice.layers} on {choice.device}, {size_text(choice.bytes)}: {choice.reason}")
        if on_card:
            print(f"torch reserved at most {size_text(torch.cuda.max_memory_reserved(name))} of {size_text(cap)}.")
    layers, theirs = cpu_layers(path, cap, context), [0.0] * len(workloads)
    if llama_bench:
        peer = replace(Peer.at(llama_bench, path, threads), gpu_layers=999)
        theirs = [time_peer(peer, workload, layers) for workload in workloads]
    print(
        f"\n| tokens/s | under {size_text(cap)} | CPU only | times | target | llama.cpp --n-cpu-moe {layers} | times |"
    )
    print("|---" * 7 + "|")
    for workload, ours, cpu, other in zip(workloads, rates[device], rates["cpu"], theirs, strict=True):
        case = f"decode after {workload.depth}" if workload.depth else f"prompt of {workload.tokens}"
        against = f"{other:.1f} | {ours / other:.2f}" if other else " | "
        print(f"| {case} | {ours:.1f} | {cpu:.1f} | {ours / cpu:.2f} | {targets[workload]} | {against} |")
