"""Tells a stalled step from a slow one. A prompt's step can take minutes, when the model is larger than memory."""

import asyncio
import time

from skerry.server.limits import Limits
from skerry.server.pump import Pump

_LOOKS = 60  # in each `idle_step`
_LEAST_WORK = 0.005  # of one core; a step that is waiting for a disk does more
_SLOWER = 20  # times the slowest step so far


async def watch(pump: Pump, limits: Limits) -> None:
    """Returns once the engine has failed. It counts its own naps, so time that the process is suspended is no stall."""
    nap = limits.idle_step / _LOOKS
    step, naps, idle_naps, work = None, 0, 0, 0.0
    while not pump.failure:
        await asyncio.sleep(nap)
        now = time.process_time() - time.thread_time()  # of all threads but the event loop's
        if pump.step_began is None or pump.step_began != step:
            step, naps, idle_naps, work = pump.step_began, 0, 0, now
            continue
        naps, idle_naps = naps + 1, idle_naps + 1
        if now - work > _LEAST_WORK * limits.idle_step:
            idle_naps, work = 0, now
        if idle_naps >= _LOOKS or naps * nap > max(limits.busy_step, _SLOWER * pump.slowest_step):
            pump.fail(f"stalled in a step for {naps * nap:.0f} seconds")
