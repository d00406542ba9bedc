"""Giving a model the formats that a scheme and rules ask for as it loads."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from skerry.api.sources import Opened, open_model
from skerry.checkpoints import Checkpoint
from skerry.errors import SkerryError
from skerry.formats import F32, FloatFormat, Format, GroupedFormat, GroupedScheme, row_bytes
from skerry.layers.decoder import Decoder
from skerry.layers.rebuilding import with_weights
from skerry.models import Model
from skerry.planning import plan_formats
from skerry.rules import Rule
from skerry.weights import Weight


def format_changes(model: Model, scheme: str | None, rules: Sequence[Rule]) -> dict[Weight, Format]:
    """The weights that are not stored as the plan has them, and their new formats."""
    changes: dict[Weight, Format] = {}
    if scheme is None and not any(rule.format for rule in rules):
        return changes
    for weight, wanted in plan_formats(model, scheme, rules).items():
        if not isinstance(wanted, GroupedScheme):
            if wanted is not weight.format:
                changes[weight] = wanted
        elif not all(_serves(part.format, wanted) for part in weight.parts):
            from skerry.quantization.rounding.plain import grouped_format

            # Only a checkpoint has static scales, and this weight is not stored with any.
            changes[weight] = grouped_format(
                replace(wanted, activations=wanted.activations and "dynamic"), weight.shape[-1]
            )
    return changes


def changed_sizes(changes: Mapping[Weight, Format]) -> dict[Weight, int]:
    return {weight: row_bytes(format, weight.size) for weight, format in changes.items()}


def reformatted(
    opened: Opened, changes: Mapping[Weight, Format], only: Collection[Weight] | None = None
) -> tuple[Checkpoint, Decoder]:
    """What a GGUF file can hold is quantized once, into the cache. The rest is rounded as the backend reads it.

    The weights keep the names that they have in the stored model, so that the same rules apply to them. With `only`,
    the others must not be read.
    """
    model, scheme = opened.stored, None if any(rule.format for rule in opened.rules) else opened.scheme
    checkpoint, copies = model.checkpoint, {weight: weight for weight in model.decoder.weights}
    decoder = model.decoder
    if plan := _for_the_cache(model, changes):
        from skerry.quantization import cached_quantization

        path = cached_quantization(model, scheme or plan, opened.device.threads, only=only)
        if path != checkpoint.path:
            cached = _open_copy(path)
            by_name = {weight.gguf_name: weight for weight in cached.decoder.weights}
            checkpoint, decoder = cached.checkpoint, cached.decoder
            copies = {weight: by_name[weight.gguf_name] for weight in copies}
    bound = {}
    for weight, copy in copies.items():
        new = _in_format(copy, changes[weight]) if weight in changes else copy
        bound[copy] = new if new.name == weight.name else replace(new, name=weight.name)
    return checkpoint, with_weights(decoder, bound)


def _open_copy(path: Path) -> Model:
    try:
        return open_model(path)
    except SkerryError as error:
        raise SkerryError(
            f"The quantized copy in the cache is gone or damaged. Load the model again, after `skerry cache --clear "
            f"{shlex.quote(path.parent.name)}` if that entry is still listed. ({error})"
        ) from None


def _serves(stored: Format, wanted: GroupedScheme) -> bool:
    """Rounding it again would only lose accuracy, and for W8A8 the checkpoint's static scale."""
    return (
        isinstance(stored, GroupedFormat)
        and stored.element == wanted.element
        and (stored.input_rounding is None) == (wanted.activations is None)
        and (wanted.group is None or stored.group == min(wanted.group, stored.columns))
    )


def _for_the_cache(model: Model, changes: Mapping[Weight, Format]) -> dict[Weight, Format] | None:
    """A weight that is to be W8A8 or the like lies in the file as it is stored, so that it is rounded only once."""
    held = {weight: format for weight, format in changes.items() if not isinstance(format, GroupedFormat)}
    kept = [weight for weight in model.decoder.weights if weight not in held]
    if not held or any(isinstance(p.format, GroupedFormat) or p.format is not w.format for w in kept for p in w.parts):
        return None
    return {weight: held.get(weight, weight.format) for weight in model.decoder.weights}


def _in_format(weight: Weight, format: Format) -> Weight:
    is_read_as_floats = format is F32 and len(weight.shape) == 1 and isinstance(weight.format, FloatFormat)
    if is_read_as_floats or all(part.format is format for part in weight.parts):
        return weight
    from skerry.quantization.rounding.plain import encoded

    return encoded(weight, format)
