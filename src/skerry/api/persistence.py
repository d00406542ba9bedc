"""The folder in which the prefix cache outlives a process, and what its entries depend on."""

import hashlib
from importlib.metadata import version

import numpy as np

from skerry.cache.folder import CacheFolder
from skerry.checkpoints import Checkpoint
from skerry.disk_cache import cache_folder, source_digest
from skerry.planning.placement import Device, Placement
from skerry.quantization.source import source_files


def open_folder(checkpoint: Checkpoint, kv: str, placement: Placement, limit: int) -> CacheFolder:
    """Any change to Skerry's source counts, since most of it has a say in what a page holds."""
    statuses = [(str(path.resolve()), path.stat()) for path in source_files(checkpoint)]
    files = [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses]
    stages = [(stage.positions, stage.device.backend) for stage in placement.stages]
    identity = (
        files,
        kv,
        stages,
        [_arithmetic(device) for device in placement.devices],
        np.__version__,
        source_digest("."),
    )
    return CacheFolder(cache_folder() / "prefixes", hashlib.sha256(ascii(identity).encode()).digest(), limit)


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
