"""Puts memory on the nodes that will read it. A page goes to the node of the thread that first writes it."""

import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import InstructionSet, Kernel, Pointer, compile_kernel, u8


def touch_on_nodes(isa: InstructionSet, team: Team, stretches: Sequence[Sequence[tuple[int, int]]]) -> None:
    """`stretches` has, for each of the team's nodes in order, the starts and stops of zeroed memory.

    It is not one of the team's stages, because in those a thread takes over what another has not reached.
    """
    kernel, homes = compile_kernel(isa, _touch, mmap.PAGESIZE), team.homes
    by_home = dict(zip(dict.fromkeys(homes), stretches, strict=True))

    def touch(member: int) -> None:
        home = homes[member]
        with team.at_home(member):
            for start, stop in by_home[home][member - homes.index(home) :: homes.count(home)]:
                kernel(start, stop)

    with ThreadPoolExecutor(team.threads) as threads:
        list(threads.map(touch, range(team.threads)))


def _touch(k: Kernel, page_bytes: int) -> None:
    """The pages that start within the stretch."""
    start, stop = k.integer(), k.integer()
    with k.loop(start + (page_bytes - 1) & -page_bytes, stop, page_bytes) as page:
        Pointer.at(page, u8).store(0)
