"""What `--device auto` does before it relies on a GPU: it compares a few tokens with the CPU's, once."""

import hashlib
from collections.abc import Callable
from contextlib import closing, suppress
from importlib.metadata import version

import numpy as np

from skerry.backends.cpu.executor import CpuExecutor
from skerry.cache.layout import pages_for
from skerry.checkpoints import Checkpoint
from skerry.disk_cache import cache_folder, source_digest
from skerry.errors import SkerryError
from skerry.executor import CacheMemory, Chunk, Executor, Limits
from skerry.layers.decoder import Decoder
from skerry.planning.placement import Placement

_COMPARED = 6  # tokens; the CPU reads each one's experts from the file
_PROMPT = 20  # tokens at least, which is enough for the kernels that prompts use
_LONGEST_PROMPT = 1024
_POOL_BYTES = 256 << 20
# Of the median token's logits, about their mean. The CPU's int8 activations move a real model's by about 0.1.
_TOLERANCE = 0.3

Started = tuple[Executor, CacheMemory]


def checked(
    start: Callable[[], Started], decoder: Decoder, checkpoint: Checkpoint, placement: Placement, threads: int
) -> Started:
    """`start()`, unless its results are not the CPU's. Then it is closed, and the error says how far off they are."""
    mark = cache_folder() / "checked" / _identity(decoder, checkpoint, placement)
    if mark.exists():
        return start()
    tokens = np.random.default_rng(0).integers(decoder.vocabulary, size=_prompt_length(placement)).tolist()
    compared = min(_COMPARED, len(tokens))
    with closing(CpuExecutor(decoder, Limits(compared, compared, 1, 1), None, threads, pool_bytes=_POOL_BYTES)) as cpu:
        expected = cpu.run([Chunk(tokens[:compared], 0, [0], compared)]).copy()
    executor, memory = start()
    try:
        pages = range(pages_for(len(tokens)))
        _compare("a prompt", executor.run([Chunk(tokens, 0, pages, len(tokens))])[:compared], expected)
        decoded = [executor.run([Chunk([tokens[at]], at, pages, 1)]).copy() for at in range(compared)]
        _compare("decoding", np.concatenate(decoded), expected)
    except BaseException:
        executor.close()
        raise
    with suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    return executor, memory


def _prompt_length(placement: Placement) -> int:
    """Long enough to be streamed."""
    thresholds = [split.threshold + 1 for split in placement.splits.values() if split.prompt_device]
    return min(max([_PROMPT, *thresholds]), _LONGEST_PROMPT, placement.step_tokens, placement.context)


def _compare(what: str, logits: np.ndarray, expected: np.ndarray) -> None:
    errors = (logits - expected).std(1) / np.maximum(expected.std(1), 1e-30)
    if not (np.isfinite(errors).all() and np.median(errors) < _TOLERANCE):
        raise SkerryError(f"its logits for {what} differ from the CPU's by {np.median(errors):.0%}")


def _identity(decoder: Decoder, checkpoint: Checkpoint, placement: Placement) -> str:
    """Of all that picks the code that runs. Which experts are where, and free memory, do not."""
    import torch

    cards = [torch.cuda.get_device_name(each.name) for each in placement.devices if each.name.startswith("cuda")]
    formats = sorted({part.format.name for weight in decoder.weights for part in weight.parts})
    splits = sorted({(bool(each.kept), bool(each.prompt_device), each.staged) for each in placement.splits.values()})
    model = str(checkpoint.path.resolve()), formats, decoder.cache_bytes_per_token
    plan = [stage.device.name for stage in placement.stages], splits, placement.pool_bytes is None
    code = torch.__version__, version("triton") if cards else "", source_digest(".")
    return hashlib.sha256(ascii((model, plan, cards, code)).encode()).hexdigest()[:32]
