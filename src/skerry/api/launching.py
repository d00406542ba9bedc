"""Placing a model and starting its executor, with a way back to the CPU from a GPU that nobody asked for."""

import gc
import sys
from functools import partial

from skerry.api.capacity import place
from skerry.api.sources import Opened
from skerry.api.usage import keep_usage
from skerry.backends.starting import start
from skerry.checkpoints import Checkpoint
from skerry.executor import CacheMemory, Executor
from skerry.layers.decoder import Decoder
from skerry.planning.placement import Placement, plan_limits


def launch(decoder: Decoder, checkpoint: Checkpoint, opened: Opened) -> tuple[Placement, Executor, CacheMemory]:
    devices, context = opened.device, opened.asked_context

    def started(placement: Placement) -> tuple[Executor, CacheMemory]:
        limits = plan_limits(placement, opened.prefix_bytes)
        return start(decoder, placement, limits, devices.threads, partial(keep_usage, decoder, checkpoint))

    placement = place(decoder, checkpoint, devices, opened.rules, context)
    if devices.automatic and devices.accelerators:
        if not placement.devices[0].is_host:
            from skerry.api.checking import checked
            from skerry.backends.torch.devices import release_memory

            try:
                return placement, *checked(partial(started, placement), decoder, checkpoint, placement, devices.threads)
            except Exception as error:  # a driver or a compiler may raise anything
                _note(f"Using the CPU, because {placement.name} failed its check: {type(error).__name__}: {error}")
            gc.collect()  # frees what the failed executor had loaded
            release_memory()
            placement = place(decoder, checkpoint, devices.on_cpu(), (), context)
        elif not devices.suiting(decoder).accelerators:
            _note("Using the CPU, because some of this model's formats have no GPU kernels. --device cuda overrides.")
    return placement, *started(placement)


def _note(message: str) -> None:
    print(message, file=sys.stderr)
