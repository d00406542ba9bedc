"""Quantize a model to files."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from skerry.formats import Format, GroupedScheme
from skerry.layers.reads import shares_read
from skerry.machine import default_threads
from skerry.models import Model
from skerry.planning.formats import format_rules
from skerry.progress import progress_bar
from skerry.quantization.exports import Output, Plan, Recipe, Request, Written, open_output
from skerry.quantization.method import Divergence, Method, Quantized, uncalibrated
from skerry.quantization.source import source_name


@dataclass(frozen=True)
class Summary:
    path: Path
    scheme: str | None  # None for a measured mix
    size: int  # of all the files, in bytes
    parameters: int
    formats: Mapping[str, int]  # how many tensors took each
    seconds: float
    bytes_read_per_token: int  # which sets the speed of decoding
    divergence: Divergence | None  # on held-out text; not measured with the fast effort
    chosen: Mapping[str, Format | GroupedScheme]  # by a rule or by measurement, for each weight's name

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.size / self.parameters


def quantize_model(
    model: Model, request: Request, method: Method, threads: int | None = None, progress: bool = True
) -> Summary:
    """The output appears whole or not at all. It replaces another only with `force`, and never the model's own."""
    started, output, threads = time.monotonic(), open_output(model, request), threads or default_threads()
    if method.effort == "fast" and method.size is None:
        result = uncalibrated(output, output.plan(method.rules), Recipe(request.scheme, {"effort": "fast"}))
        written = write(output, result, threads, progress)
    else:
        from skerry.quantization.pipeline import quantized

        with quantized(output, method, threads, progress) as result:
            written = write(output, result, threads, progress)
    if request.card:
        output.write_card(written, result.recipe, result.divergence.described() if result.divergence else {})
    if request.format == "gguf" and (settings := model.unlike_llama_cpp):
        logging.getLogger("skerry").warning(
            f"llama.cpp does not follow this model's {', '.join(settings)}, so it will refuse the file or give "
            "other results than Skerry."
        )
    ruled = format_rules(model, None, method.rules)
    return Summary(
        written.path,
        result.recipe.scheme,
        written.size,
        sum(weight.size for weight in result.plan),
        written.formats,
        time.monotonic() - started,
        _bytes_read(output, result.plan),
        result.divergence,
        {weight.name: format for weight, format in result.plan.items() if ruled[weight] or weight in result.chosen},
    )


def write(output: Output, result: Quantized, threads: int, progress: bool) -> Written:
    name, scheme = source_name(output.model.checkpoint), result.recipe.scheme or "its mix of formats"
    title = "Writing" if result.divergence else f"Quantizing {name} to {scheme}"  # fast rounding happens as it writes
    with progress_bar(title, sum(weight.size for weight in result.plan), progress) as advance:
        return output.write(result.weights, result.recipe, threads, advance)


def _bytes_read(output: Output, plan: Plan) -> int:
    shares = shares_read(output.model.decoder)
    return round(sum(output.weight_size(weight, plan[weight]) * share for weight, share in shares.items()))
