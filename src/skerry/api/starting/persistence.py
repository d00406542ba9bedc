"""The folder in which the prefix cache outlives a process, and what its entries depend on."""

from dataclasses import replace
from importlib.metadata import version

import numpy as np

from skerry.api.sources import Opened
from skerry.cache.folder import CacheFolder
from skerry.checkpoints import Checkpoint
from skerry.disk_cache import cache_folder, digest, source_digest
from skerry.formats import format_name
from skerry.planning.placement import Device, Placement
from skerry.quantization.source import source_files
from skerry.rules import Match, Rule


def open_folder(checkpoint: Checkpoint, opened: Opened, placement: Placement) -> CacheFolder:
    """Any change to Skerry's source counts, since most of it has a say in what a page holds."""
    statuses = [(str(path.resolve()), path.stat()) for path in source_files(checkpoint)]
    files = [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses]
    stages = [(stage.positions, stage.device.backend) for stage in placement.stages]
    identity = (
        files,
        (opened.kv, opened.scheme, [_effect(rule) for rule in opened.rules]),
        stages,
        [_arithmetic(device) for device in placement.devices],
        np.__version__,
        source_digest("."),
    )
    return CacheFolder(cache_folder() / "prefixes", digest(identity).encode(), opened.persisted_bytes)


def _effect(rule: Rule) -> tuple[object, ...]:
    """All of a fitted rule but where it was written. Dumps count, so that a first run with them skips no token."""
    format = rule.format and format_name(rule.format)
    return sorted(rule.match.among or ()), format, replace(rule, match=Match(), format=None, origin="")


def _arithmetic(device: Device) -> tuple[str, ...]:
    if device.backend == "cpu":
        import llvmlite

        from skerry.backends.cpu.vector import best_instruction_set

        return best_instruction_set().name, llvmlite.__version__
    import torch

    if device.name.startswith("cpu"):
        return torch.backends.cpu.get_cpu_capability(), torch.__version__
    if not device.name.startswith("cuda"):
        return device.name, torch.__version__
    kernels = version("triton") if device.backend == "triton" else ""
    return torch.cuda.get_device_name(device.name), torch.__version__, kernels
