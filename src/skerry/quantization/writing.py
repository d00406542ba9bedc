"""Stream a model through the encoders into a GGUF file."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from skerry.checkpoints.gguf_writer import PlannedTensor, write_gguf
from skerry.formats import F32, Format
from skerry.models import Model
from skerry.quantization.metadata import output_metadata
from skerry.quantization.pieces import EncodedWeights, cut
from skerry.weights import Weight


def write_quantized(
    model: Model,
    out: Path,
    scheme: str,
    plan: Mapping[Weight, Format],
    force: bool,
    threads: int,
    advance: Callable[[int], None],
) -> None:
    plan = {model.gguf_weight(weight): format for weight, format in plan.items()}
    pieces = (piece for weight, format in plan.items() for piece in cut(weight, format, threads))
    with ThreadPoolExecutor(threads, "skerry-quantize") as pool:
        encoded = EncodedWeights(pieces, pool, threads, advance)
        tensors = [_as_it_is(name, values) for name, values in model.gguf_extra_tensors().items()]
        for weight, format in plan.items():
            produce = functools.partial(encoded.take, weight)
            tensors.append(PlannedTensor(weight.gguf_name, format, weight.shape, produce))
        write_gguf(out, output_metadata(model, scheme), tensors, force)


def _as_it_is(name: str, values: np.ndarray) -> PlannedTensor:
    return PlannedTensor(name, F32, values.shape, lambda: iter([values.view(np.uint8)]))
