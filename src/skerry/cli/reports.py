"""Results as plain tables, or as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from skerry.progress import counted, note, size_text, visible

if TYPE_CHECKING:
    from skerry.api.inspection import Inspection
    from skerry.api.measuring.benchmarking import Benchmark
    from skerry.api.measuring.comparison import Compared
    from skerry.api.measuring.evaluation import Evaluation
    from skerry.api.measuring.profiling import Operation, Profile
    from skerry.quantization import Summary


def show_json(result: Any) -> None:
    print(json.dumps(asdict(result), indent=2), flush=True)


def show_table(rows: Sequence[Sequence[object]], left_columns: int = 2, ends_in_words: bool = False) -> None:
    cells = [[visible(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    left = {*range(left_columns), *[len(widths) - 1] * ends_in_words}
    for row in cells:
        padded = [cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        print("  ".join(padded).rstrip(), flush=True)


def show_quantization(summary: Summary) -> None:
    formats = ", ".join(f"{count} {name}" for name, count in summary.formats.items())
    note(f"Took {summary.seconds:.1f} s. Tensors: {formats}.")
    result = (
        f"{summary.scheme or 'a measured mix'}, {size_text(summary.size)}, {summary.bits_per_weight:.2f} bits a weight"
    )
    result += f", {size_text(summary.bytes_read_per_token)} read for each token"
    for what, figure in summary.divergence.described().items() if summary.divergence else ():
        note(f"{what[0].upper()}{what[1:]}: {figure}")
    print(visible(f"{summary.path}: {result}"), flush=True)


def show_inspection(model: Inspection) -> None:
    experts = f", {model.active_experts} of {model.experts} experts active" if model.experts else ""
    available = f", of {size_text(model.available_memory_bytes)}" if model.available_memory_bytes else ""
    stored = f"planned as {model.scheme}" if model.scheme else "as stored"
    if any(choice.rule for choice in model.formats):
        stored = f"{stored} with rules" if model.scheme else "planned by the rules"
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
    _show_plan(model)


def _show_plan(model: Inspection) -> None:
    ruled = [(c.role, c.layers, c.format, c.tensors, size_text(c.bytes), c.reason) for c in model.formats if c.rule]
    placed = [(c.part, c.layers, c.device, c.prompt_device, size_text(c.bytes), c.reason) for c in model.placement]
    memory = [
        (
            d.device,
            *(size_text(size) for size in (d.weight_bytes, d.working_bytes, d.full_context_bytes)),
            "unknown" if d.available_bytes is None else size_text(d.available_bytes),
        )
        for d in model.devices
    ]
    dumps = [(c.role, c.layers, c.folder, c.rule) for c in model.dumps]
    for heading, rows, left_columns, ends_in_words in (
        (("role", "layers", "format", "tensors", "size", "rule"), ruled, 3, True),
        (("part", "layers", "generates on", "prompts on", "size", "why"), placed, 4, True),
        (("device", "weights", "working", "with a full context", "available"), memory, 1, False),
        (("dumped", "layers", "folder", "rule"), dumps, 3, True),
    ):
        if rows:
            print()
            show_table([heading, *rows], left_columns, ends_in_words)
    if notes := [*map(str, model.idle_rules), *filter(None, [model.refusal])]:
        print("", *map(visible, notes), sep="\n", flush=True)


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


def show_comparison(results: Sequence[Compared], as_json: bool) -> None:
    first = results[0].evaluation
    if len(results) == 1:
        (show_json if as_json else show_evaluation)(first)
    elif as_json:
        fields = [{"model": r.name, "weight_bytes": r.weight_bytes, **asdict(r.evaluation)} for r in results]
        print(json.dumps(fields, indent=2), flush=True)
    else:
        rows = [["model", "size", "perplexity"]]
        rows += [[r.name, size_text(r.weight_bytes), f"{r.evaluation.perplexity:.4f}"] for r in results]
        if first.kl_divergence is not None:
            rows[0] += ["KL divergence", "top-1 agreement"]
            for row, result in zip(rows[1:], results, strict=True):
                row += [f"{result.evaluation.kl_divergence:.6f}", f"{result.evaluation.top1_agreement:.2%}"]
            rows.append(["(reference)", "", f"{first.reference_perplexity:.4f}", "", ""])
        note(f"Scored {first.tokens:,} tokens, in windows of {first.window}.")
        show_table(rows, left_columns=1)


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
    if ceilings := result.ceilings:
        print(
            f"\nCeilings: {ceilings.memory_bytes_per_second / 1e9:.1f} GB/s of memory reads, "
            f"{ceilings.multiply_adds_per_second / 1e9:.0f} G multiply-adds a second on bytes and "
            f"{ceilings.float_multiply_adds_per_second / 1e9:.0f} G on floats."
        )
    for t in result.timings:
        if t.profile:
            steps = counted(t.profile.steps, "step")
            print(f"\n{t.kind} {t.tokens}, depth {t.depth}, batch {t.batch}: the mean of {steps}")
            _show_profile(t.profile)


def _show_profile(profile: Profile) -> None:
    def row(part: Operation, indent: str = "") -> list[str]:
        cells = [indent + part.name, f"{part.seconds * 1e3:.3f}", f"{part.seconds / profile.step_seconds:.1%}"]
        if part.limit_seconds is None:
            return cells + [""] * 5
        cells += [f"{part.limit_seconds * 1e3:.3f}", f"{part.limit_seconds / part.seconds:.0%}"]
        return [*cells, f"{part.bytes / 1e6:.1f}", f"{part.multiply_adds / 1e6:.1f}", f"{part.barriers:.0f}"]

    rows = [["operation", "ms", "share", "limit, ms", "reached", "MB", "M multiply-adds", "barriers"]]
    for operation in profile.operations:
        rows += [row(operation), *(row(stage, "  ") for stage in operation.stages if len(operation.stages) > 1)]
    show_table(rows, left_columns=1)
    print(
        f"A step takes {profile.step_seconds * 1e3:.3f} ms, of which {profile.serial_share:.1%} is serial. "
        f"Barriers: {profile.barriers_per_step:.0f} a step, {profile.barriers_per_token:.1f} a token.",
        flush=True,
    )
