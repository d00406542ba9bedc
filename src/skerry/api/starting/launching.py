"""Placing a model and starting its executor, with a way back to the CPU from a GPU that nobody asked for."""

import gc
from contextlib import suppress
from functools import partial

from skerry.api.placing.capacity import place
from skerry.api.placing.usage import keep_usage
from skerry.api.sources import Opened
from skerry.backends.starting import start
from skerry.checkpoints import Checkpoint
from skerry.executor import CacheMemory, Executor
from skerry.layers.decoder import Decoder
from skerry.planning.placement import Placement, plan_limits
from skerry.progress import note


def launch(decoder: Decoder, checkpoint: Checkpoint, opened: Opened) -> tuple[Placement, Executor, CacheMemory]:
    devices, context = opened.device, opened.asked_context

    def started(placement: Placement, model: Decoder) -> tuple[Executor, CacheMemory]:
        limits = plan_limits(placement, opened.prefix_bytes)
        return start(model, placement, limits, devices.threads, partial(keep_usage, decoder, checkpoint))

    placement = place(decoder, checkpoint, devices, opened.rules, context)
    if devices.accelerators and placement.devices[0].is_host:
        if not devices.suiting(decoder).accelerators:
            note("Using the CPU, because some of this model's formats have no GPU kernels. --device cuda overrides.")
        elif not any(rule.generate_device or rule.prefill_device for rule in opened.rules):
            names = " or ".join(device.name for device in devices.accelerators)
            note(f"Using the CPU, because no part of the model fits on {names}. `skerry inspect` shows the plan.")
    elif devices.accelerators and devices.automatic:
        if placement.refusal:  # torch takes RAM too, so the CPU may manage alone
            alone = place(decoder, checkpoint, devices.on_cpu(), opened.rules, context)
            if not alone.refusal and alone.devices[0].is_host:
                note(f"Using the CPU, because a plan for {placement.name} does not fit: {placement.refusal}")
                placement = alone
        else:
            from skerry.api.starting.checking import checked
            from skerry.backends.torch.devices import release_memory

            try:
                return placement, *checked(partial(started, placement), decoder, checkpoint, placement, devices.threads)
            except Exception as error:  # a driver or a compiler may raise anything
                note(f"Using the CPU, because {placement.name} failed its check: {type(error).__name__}: {error}")
            gc.collect()  # frees what the failed executor had loaded
            with suppress(RuntimeError):  # after an illegal access, every call to the card raises
                release_memory()
            placement = place(decoder, checkpoint, devices.on_cpu(), (), context)
    return placement, *started(placement, decoder)
