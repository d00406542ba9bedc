"""From a placement to the executor that runs it. Only the backends that it names are imported."""

from collections.abc import Callable, Mapping

import numpy as np

from skerry.executor import CacheMemory, Executor, Limits
from skerry.layers.decoder import Decoder
from skerry.planning.placement import Device, Placement

UsageKeeper = Callable[[Mapping[int, np.ndarray]], None]


def start(
    decoder: Decoder, placement: Placement, limits: Limits, threads: int, keep_usage: UsageKeeper | None = None
) -> tuple[Executor, CacheMemory]:
    if len(placement.devices) > 1:
        from skerry.backends.hybrid.executor import HybridExecutor

        hybrid = HybridExecutor(decoder, placement, limits, threads, keep_usage)
        return hybrid, hybrid.memory
    positions = placement.stages[0].positions
    blocks = range(max(positions.start - 1, 0), min(positions.stop - 1, len(decoder.blocks)))
    return start_on(placement.devices[0], decoder, limits, blocks, threads, placement.pool_bytes)


def start_on(
    device: Device,
    decoder: Decoder,
    limits: Limits,
    blocks: range,
    threads: int,
    pool_bytes: int | None,
    replays_prompts: bool = True,
) -> tuple[Executor, CacheMemory]:
    if device.backend == "cpu":
        from skerry.backends.cpu.executor import CpuExecutor

        native = CpuExecutor(decoder, limits, blocks, threads, pool_bytes=pool_bytes, borrowing=True)
        return native, native.memory
    import torch

    from skerry.backends.torch.cache_memory import TorchMemory
    from skerry.backends.torch.executor import TorchExecutor

    if device.backend == "triton":
        from skerry.backends.triton.executor import TritonExecutor

        fused = TritonExecutor(decoder, limits, blocks, device.name, replays_prompts)
        return fused, TorchMemory(fused, fused.resident.shared_cache, fused.resident.shared_states)
    torch.set_num_threads(threads)
    reference = TorchExecutor(decoder, limits, blocks, device.name)
    return reference, TorchMemory(reference, reference.cache, reference.states)
