"""What `--device auto` does before it relies on a GPU, once for each model and kind of plan.

Logits cannot be held close to the CPU's, since a rounding in one block sends a token to other experts in the next. So
the plan is started twice. First the host watches its blocks, and each is held to the torch backend on the same input.
Watching rules out graphs and overlap, so then the plan runs as it will be used, and must give the same logits.
"""

import gc
from collections.abc import Callable
from contextlib import closing
from importlib import import_module

import torch

from skerry.api.starting.checking.blocks import BlockCheck, logit_errors
from skerry.api.starting.checking.trial import Trial
from skerry.backends.torch.devices import release_memory
from skerry.checkpoints import Checkpoint
from skerry.disk_cache import cache_folder, digest, files, source_digest
from skerry.errors import SkerryError
from skerry.executor import CacheMemory, Executor
from skerry.layers.decoder import Decoder
from skerry.planning.placement import Placement
from skerry.progress import note

_REPEAT_TOLERANCE = 1e-3  # of any step's logits; the same kernels should give the same bits

Started = tuple[Executor, CacheMemory]


def checked(
    start: Callable[[Decoder], Started], decoder: Decoder, checkpoint: Checkpoint, placement: Placement, threads: int
) -> Started:
    """`start(decoder)`, unless its results are wrong. Then it is closed, and the error says where, and by how much."""
    trial = Trial.of(placement, decoder.vocabulary)
    if placement.positions.start:
        trial = trial.with_states(decoder.state_width)
    mark = cache_folder() / "checked" / _identity(decoder, checkpoint, placement, trial)
    if files.load(mark) is not None:
        return start(decoder)
    note(f"Checking {placement.name} against the CPU. This is done once.")
    blocks = BlockCheck(decoder, placement, trial)
    with closing(start(blocks.watched)[0]) as executor:
        expected = trial.run(executor)
    del executor
    gc.collect()
    release_memory()
    torch.set_num_threads(threads)
    blocks.compare(expected)

    executor, memory = start(decoder)
    try:
        trial.rehearse(executor)
        error = logit_errors(trial.run(executor), expected).max()
        if not error < _REPEAT_TOLERANCE:
            raise SkerryError(f"its logits change by {error:.1%} when steps are replayed and copies overlap")
    except BaseException:
        executor.close()
        raise
    files.save(mark, b"")
    return executor, memory


def _identity(decoder: Decoder, checkpoint: Checkpoint, placement: Placement, trial: Trial) -> str:
    """Of all that picks the code that runs. Which experts are where, and free memory, do not."""
    cards = [torch.cuda.get_device_name(each.name) for each in placement.devices if each.name.startswith("cuda")]
    matrices = sorted({(part.format.name, weight.shape) for weight in decoder.weights for part in weight.parts})
    splits = sorted({(bool(each.kept), bool(each.prompt_device), each.staged) for each in placement.splits.values()})
    model = str(checkpoint.path.resolve()), matrices, decoder.cache_bytes_per_token
    stages = [stage.device.name for stage in placement.stages]
    plan = placement.name, placement.positions, stages, splits, placement.pool_bytes is None, trial.lengths
    code = torch.__version__, import_module("triton").__version__ if cards else "", source_digest(".")
    return digest((model, plan, cards, code))
