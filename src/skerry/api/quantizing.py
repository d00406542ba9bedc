"""`skerry.quantize`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Never

from skerry.api.placing.devices import check_threads, tuning_devices
from skerry.api.sources import Source, fit_rules, open_model, open_rules
from skerry.checkpoints.atomic import check_destination
from skerry.cluster import checked_address
from skerry.engine.arguments import byte_size, check_choice, check_keywords, check_number, whole_number
from skerry.errors import SkerryError
from skerry.formats import FloatFormat
from skerry.progress import note
from skerry.quantization import Summary, quantize_model
from skerry.quantization.exports import checked_request
from skerry.quantization.exports.request import Request, is_same
from skerry.quantization.method import CALIBRATION_TOKENS, EFFORTS, Method
from skerry.quantization.source import check_links, model_files
from skerry.rules import write_formats
from skerry.user_files import user_path

_MOST_TOKENS = 1 << 22
_LARGEST_SEED = 2**63 - 1  # which torch and a GGUF header both hold


def quantize(
    model: Source,
    out: Source,
    *,
    scheme: str | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    effort: str = "calibrated",
    calibration: Source | None = None,
    calibration_tokens: int = CALIBRATION_TOKENS,
    rules: Source | None = None,
    save_rules: Source | None = None,
    format: str | None = None,
    group_size: int | None = None,
    split_size: int | str | None = None,
    card: bool = False,
    force: bool = False,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
    **unknown: Never,
) -> Summary:
    """Write `model` to `out`, which appears whole or not at all, and replaces an earlier output only with `force`.

    Give a `scheme`, or have each tensor's format chosen to fit a `size` such as "780MiB", or `bits` for each weight.
    With `cluster`, the address of a Ray cluster, its nodes do the calibrated rounding.
    """
    # Whatever needs no model is checked first, so that a mistake does not cost a download.
    check_keywords(unknown, list(quantize.__kwdefaults__ or ()))
    check_choice("effort", effort, *EFFORTS)
    given = [f"--{name}" for name, value in (("scheme", scheme), ("size", size), ("bits", bits)) if value is not None]
    if len(given) > 1:
        raise SkerryError(f"{' and '.join(given)} each decide the formats. Give only one of them.")
    size = None if size is None else byte_size("size", size)
    if bits is not None:
        check_number("bits", bits, 1, 32)
    request = checked_request(out, scheme, format, group_size, split_size, card, force)
    effort, text, saved = effort.lower(), _path("calibration", calibration), _path("save_rules", save_rules)
    if text and effort == "fast":
        raise SkerryError("--effort fast rounds with no calibration. Drop it, or drop --calibration.")
    if text and (not text.exists() or text.is_dir()):
        raise SkerryError(f"There is no calibration file at {text}. Check the path.")
    inputs = [path for path in (text, _path("rules", rules)) if path]
    if replaced := next(filter(request.takes, inputs), None):
        raise SkerryError(f"The output would replace {replaced}, which this run reads. Choose another name.")
    _check_saved(saved, request, inputs)
    rule_file = open_rules(rules)
    tokens = whole_number("calibration_tokens", calibration_tokens, 1, _MOST_TOKENS)
    seed = whole_number("seed", seed, 0, _LARGEST_SEED)
    own_threads, devices = check_threads(threads), tuning_devices(device) if effort == "tuned" else ()
    address = None if cluster is None else checked_address(cluster)

    source = open_model(model)
    check_links(source.checkpoint)
    _check_saved(saved, request, model_files(source.checkpoint))
    if bits is not None:
        size = int(bits * sum(weight.size for weight in source.decoder.weights) / 8)
    method = Method(effort, size, fit_rules(rule_file, source).rules, text, tokens, seed, devices)
    with ExitStack() as held:
        if address:
            from skerry.api.starting.clustering import rounding_on

            method = held.enter_context(rounding_on(address, model, source, method, threads and own_threads))
        summary = quantize_model(source, request, method, own_threads, progress)
    if saved:
        write_formats(saved, summary.chosen, force)
    if progress and not all(isinstance(weight.format, FloatFormat) for weight in source.decoder.weights):
        note("The source was already quantized. Its original weights would give a better result.")
    return summary


def _check_saved(saved: Path | None, request: Request, inputs: Sequence[Path]) -> None:
    """Of the path for `save_rules`."""
    if saved is None:
        return
    if request.takes(saved) or any(is_same(saved, path) for path in inputs):
        raise SkerryError(f"{saved} is a file that this run reads or writes. Save the rules under another name.")
    check_destination(saved, request.force)


def _path(name: str, given: Source | None) -> Path | None:
    return None if given is None else user_path(name, given)
