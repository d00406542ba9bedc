"""Results as plain tables, or as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from skerry.api.capacity import size_text
from skerry.cli.terminal import note, visible
from skerry.progress import counted

if TYPE_CHECKING:
    from skerry.api.benchmarking import Benchmark
    from skerry.api.evaluation import Evaluation
    from skerry.api.inspection import Inspection
    from skerry.quantization import Summary


def show_json(result: Any) -> None:
    print(json.dumps(asdict(result), indent=2), flush=True)


def show_table(rows: Sequence[Sequence[object]], left_columns: int = 2) -> None:
    cells = [[visible(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [cell.ljust(widths[i]) if i < left_columns else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        print("  ".join(padded).rstrip(), flush=True)


def show_quantization(summary: Summary) -> None:
    formats = ", ".join(f"{count} {name}" for name, count in summary.formats.items())
    note(f"Took {summary.seconds:.1f} s. Tensors: {formats}.")
    result = f"{summary.scheme}, {size_text(summary.size)}, {summary.bits_per_weight:.2f} bits a weight"
    print(visible(f"{summary.path}: {result}"), flush=True)


def show_inspection(model: Inspection) -> None:
    experts = f", {model.active_experts} of {model.experts} experts active" if model.experts else ""
    available = f", of {size_text(model.available_memory_bytes)}" if model.available_memory_bytes else ""
    stored = f"planned as {model.scheme}" if model.scheme else "as stored"
    context = f"{model.context:,} tokens" if model.context else "none: the weights do not fit in memory"
    if model.context != model.trained_context:
        context += f" (made for {model.trained_context:,})"
    full = size_text(model.full_context_memory_bytes)
    state = (
        [("state per sequence", size_text(model.state_bytes_per_sequence))] if model.state_bytes_per_sequence else []
    )
    unloaded = [("left on disk", f"{size_text(model.unloaded_bytes)} of n-gram tables")] if model.unloaded_bytes else []
    show_table([
        ("path", model.path),
        ("architecture", f"{model.architecture}, {model.layers} layers{experts}"),
        ("vocabulary", f"{model.vocabulary:,}"),
        ("parameters", f"{model.parameters:,}, of which a token uses {model.active_parameters:,}"),
        ("weights", f"{size_text(model.weight_bytes)} {stored}, {model.bits_per_weight:.2f} bits each"),
        *unloaded,
        ("read per token", size_text(model.bytes_read_per_token)),
        ("cache per token", size_text(model.cache_bytes_per_token)),
        *state,
        ("context", context),
        ("device", f"{model.device}, {counted(model.threads, 'thread')}"),
        ("memory", f"{size_text(model.memory_bytes)} at the start and {full} with a full context{available}"),
    ])  # fmt: skip
    print()
    groups = [(g.role, g.format, g.tensors, f"{g.parameters:,}", size_text(g.bytes)) for g in model.weights]
    show_table([("role", "format", "tensors", "parameters", "size"), *groups])


def show_evaluation(result: Evaluation) -> None:
    rows = [
        ("tokens scored", f"{result.tokens:,}, in windows of {result.window}"),
        ("perplexity", f"{result.perplexity:.4f}"),
    ]
    if result.kl_divergence is not None:
        rows += [
            ("reference perplexity", f"{result.reference_perplexity:.4f}"),
            ("KL divergence", f"{result.kl_divergence:.6f}"),
            ("top-1 agreement", f"{result.top1_agreement:.2%}"),
        ]
    show_table(rows)


def show_benchmark(result: Benchmark) -> None:
    note(f"On {result.device} with {counted(result.threads, 'thread')}.")
    rows = [
        (
            t.kind,
            t.tokens,
            t.depth,
            t.batch,
            *(f"{rate:.1f}" for rate in (t.tokens_per_second, min(t.samples), max(t.samples))),
        )
        for t in result.timings
    ]
    show_table([("workload", "tokens", "depth", "batch", "tokens/s", "slowest", "fastest"), *rows], left_columns=1)
