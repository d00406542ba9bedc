"""The native side of the pool: whether a layer can run, and packing what a reader has read."""

from skerry.backends.cpu.kernels.matmul import Group
from skerry.backends.cpu.kernels.repack import Repack
from skerry.backends.cpu.vector import Kernel, Record, address, f32, i32, i64, integer, strided

ABSENT, COMING, READY = range(3)  # an expert's states
_REMEMBERED_TOKENS = 16  # roughly how far back an expert's uses count


class Admit(Record):
    tokens = address(i64)
    groups = address()
    group_count = address(i64)
    experts = integer()
    states = address(i32)
    usage = address(f32)  # for each expert, the share of recent tokens that chose it
    guesses = strided(i32)  # the next layer's experts for each token, the likeliest first
    trusted = integer()  # how many of a token's guesses are worth a read
    next_states = address(i32)


def admit(k: Kernel) -> None:
    """One item, which counts the layer's choices and halts the list if there is anything to read or wait for."""
    stage = Admit(k.pointer())
    tokens, usage, lacking = stage.tokens[0], stage.usage, k.variable(i64)
    share = k.constant(f32, 1) / (tokens + _REMEMBERED_TOKENS).to(f32)
    with k.loop(stage.experts) as expert:
        usage[expert] *= share * _REMEMBERED_TOKENS
    with k.loop(stage.group_count[0]) as index:
        group = Group(stage.groups)[index]
        usage[group.expert] += group.count.to(f32) * share
        with k.when((stage.states + group.expert).acquire().differs(READY)):
            lacking.value = 1
    with k.loop(tokens) as token, k.loop(stage.trusted) as rank:
        guess = stage.guesses[token][rank]
        with k.when(stage.next_states[guess].equals(ABSENT)):
            lacking.value = 1
    k.give(lacking.value)


def repack_panels(k: Kernel) -> None:
    """All the items of a `repack` job, so that its thread does without Python until the end."""
    repack, job, panels = k.integer(), Repack(k.pointer()), k.integer()
    with k.loop(panels) as panel:
        k.call(repack, job.pointer, panel)
    k.fence()  # Python marks the expert READY with a plain store, which on Arm could otherwise be seen first
