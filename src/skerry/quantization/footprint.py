"""The disk and the memory that a run needs, so that one which cannot end is refused before it starts."""

import math
from collections.abc import Iterator, Sequence

from skerry.errors import SkerryError
from skerry.layers.decoder import Decoder, find
from skerry.machine import memory_limit
from skerry.ops import Linear
from skerry.progress import size_text
from skerry.quantization.rounding.metric import metric_bytes

_SUM_BYTES = 2  # for each pair of a matrix's columns: half of the float32 moment
_TUNED_WEIGHT_BYTES = 12
_TUNED_STATE_BYTES = 16  # for each token and channel: float32 in both models, before a block and after it
_NO_CALIBRATION = "--effort fast with a --scheme"


def disk_needed(decoder: Decoder, output_size: int, rounds: bool, tuned_tokens: int) -> int:
    """Beside the output lie the rounded weights, and for tuning also its journal of rows and states, and its result."""
    copies = 4 if tuned_tokens else 2 if rounds else 1
    return copies * output_size + _state_bytes(decoder, tuned_tokens)


def check_memory(decoder: Decoder, tuned_tokens: int, devices: Sequence[str]) -> None:
    """Only the largest arrays are counted, so whatever is refused could not have fitted."""
    limit = memory_limit()
    for needed, what, remedy in _needs(decoder, tuned_tokens, devices):
        if needed > limit:
            raise SkerryError(
                f"{what} needs at least {size_text(needed)} of memory, and there is {size_text(limit)}. "
                f"Use a machine with more, or {remedy}."
            )


def _needs(decoder: Decoder, tuned_tokens: int, devices: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    for layer, block in enumerate(decoder.blocks):
        weights = [linear.weight for linear in find(block, Linear)]
        inputs = {(math.prod(weight.shape[:-2]), weight.shape[-1]) for weight in weights}
        sums = _SUM_BYTES * sum(matrices * columns**2 for matrices, columns in inputs)
        yield sums, f"Calibrating layer {layer}", _NO_CALIBRATION
        widest = max(weights, key=lambda weight: weight.shape[-1])
        yield metric_bytes(widest.shape[-1]), f"Rounding {widest.name}, with its wide rows,", _NO_CALIBRATION
        if tuned_tokens:
            on_host = sum(weight.size for weight in weights) if all(d.startswith("cpu") for d in devices) else 0
            needed = _state_bytes(decoder, tuned_tokens) + _TUNED_WEIGHT_BYTES * on_host
            remedy = "fewer --calibration-tokens, or --effort calibrated"
            yield needed, f"Tuning layer {layer} on {tuned_tokens:,} tokens", remedy


def _state_bytes(decoder: Decoder, tokens: int) -> int:
    return _TUNED_STATE_BYTES * tokens * decoder.state_width
