"""How long a context, how large a cache and how large a pool of experts fit beside each device's weights."""

from collections.abc import Sequence
from dataclasses import replace

from skerry.cache.layout import PAGE_TOKENS, pages_for
from skerry.errors import SkerryError
from skerry.executor import Limits
from skerry.planning.placement.plan import Placement, Share
from skerry.progress import size_text

STEP_TOKENS = 512
BATCH_SEQUENCES = 64  # of one `generate_batch` that run at a time
LOGITS_SHARE = 32  # a step's logits take at most this part of the host's memory
_SHARED_TOKENS = 1 << 17  # what concurrent sequences may hold together, unless one context is longer
_PREFIX_BYTES = 2 << 30  # that are kept for later prompts by default, or a quarter of the spare memory if that is less
_LEAST_SNAPSHOTS = 4  # by default; one turn of a chat may leave three
# Experts leave memory sooner than the default context falls below this. Beside a pool, the cache takes up to three
# quarters of the spare memory to reach it, and up to a quarter to go beyond.
_CRAMPED_CONTEXT = 4096
_POOLED_STATES = 16  # beside a pool, room for slots and snapshots, if an eighth of the spare memory holds them


def tokens_that_fit(share: Share, most: int, sequences: int = 1) -> int:
    """Beside the recurrent state of that many sequences."""
    if share.device.memory is None:
        return most
    spare = share.device.memory - share.bytes_for(0, sequences)
    if spare < 0:
        return 0
    page = share.bytes_per_token * PAGE_TOKENS
    return min(most, spare // page * PAGE_TOKENS) if page else most


def pooled(share: Share, least_pool: int, asked: int | None, longest: int) -> Share:
    """The host's share, with its experts left in the file if they crowd out the context.

    The pool gets `least_pool` or more for good, and at run time borrows whatever the cache has not yet used.
    """
    wanted = asked or min(longest, _CRAMPED_CONTEXT)
    if share.device.memory is None or not 0 < least_pool < share.expert_bytes:
        return share
    if tokens_that_fit(share, longest) >= wanted:
        return share
    rest = replace(share, weight_bytes=share.weight_bytes - share.expert_bytes)
    spare = share.device.memory - rest.bytes_for(0) - least_pool
    states = min(_POOLED_STATES * share.state_bytes_per_sequence, max(spare // 8, 0))
    room = max(spare - states, 0) // max(share.bytes_per_token, 1)
    tokens = min(
        max(min(room * 3 // 4, _CRAMPED_CONTEXT), room // 4), _SHARED_TOKENS, BATCH_SEQUENCES * (asked or longest)
    )
    pages = max(tokens // PAGE_TOKENS, pages_for(asked or 1))
    pool = least_pool + max(spare - states - pages * PAGE_TOKENS * share.bytes_per_token, 0)
    return replace(rest, weight_bytes=rest.weight_bytes + pool, pool_bytes=pool)


def enough_bytes(share: Share, context: int) -> int:
    """A setting, in whole MiB, with which the share fits. More memory on the host also brings more logits."""
    needed = share.bytes_for(PAGE_TOKENS * pages_for(context))
    return -(-(needed + (needed // (LOGITS_SHARE - 1) if share.device.is_host else 0)) // 2**20) << 20


def shortage(share: Share, asked: int | None, longest: int) -> str | None:
    """Why the share does not fit its device, with a setting that would."""
    room, device = tokens_that_fit(share, longest), share.device
    if device.memory is None or room >= (asked or 1):
        return None
    where, option = ("", "--memory") if device.is_host else (f" on {device.name}", "--gpu-memory")
    enough = enough_bytes(share, asked or min(longest, STEP_TOKENS)) >> 20
    if room:
        return (
            f"A context of {asked} tokens needs {size_text((asked or 0) * share.cache_bytes_per_token)} of cache"
            f"{where}, and only {room} tokens fit in memory beside the weights. "
            f"Give --context {room}, or {option} {enough}MiB if that much is free."
        )
    pool = " even with its experts read from the file" if share.pool_bytes else ""
    other = "ask for a --scheme with fewer bits" if device.is_host else "let the rules put less on it"
    return (
        f"The model needs {size_text(share.weight_bytes)} for its weights{where}{pool} and "
        f"{size_text(share.bytes_for(0) - share.weight_bytes)} to work in, plus its cache, and there is "
        f"{size_text(device.memory)} of memory. It fits in {option} {enough}MiB if that much is free; or {other}."
    )


def plan_limits(placement: Placement, prefix_bytes: int | None = None) -> Limits:
    """Refuses a placement that does not fit."""
    if placement.refusal:
        raise SkerryError(placement.refusal)
    shares, context = placement.shares, placement.context
    wanted = max(pages_for(context), min(BATCH_SEQUENCES * pages_for(context), pages_for(_SHARED_TOKENS)))
    cached_pages, snapshots = _prefixes_wanted(shares, prefix_bytes)
    recurrent = [share for share in shares if share.state_bytes_per_sequence]
    states = min((_states_that_fit(share, context, BATCH_SEQUENCES + snapshots) for share in recurrent), default=0)
    snapshots = min(snapshots, max(states // 2, states - BATCH_SEQUENCES))
    slots = min(BATCH_SEQUENCES, states - snapshots)
    most = PAGE_TOKENS * max(wanted, cached_pages if prefix_bytes else 0)
    pages = pages_for(min(tokens_that_fit(share, most, slots + snapshots) for share in shares))
    return Limits(
        placement.step_tokens,
        context,
        pages,
        slots,
        cached_pages,
        prefix_bytes is None,
        snapshots,
        placement.step_outputs,
    )


def _prefixes_wanted(shares: Sequence[Share], asked: int | None) -> tuple[int, int]:
    """Pages and snapshots. Where there is recurrent state, each get half of the bytes."""
    holders = [share for share in shares if share.cache_bytes_per_token or share.state_bytes_per_sequence]
    spares = [share.device.memory - share.bytes_for(0, 0) for share in holders if share.device.memory is not None]
    size = asked if asked is not None else min(_PREFIX_BYTES, sum(spares) // 4) if spares else _PREFIX_BYTES
    state = sum(share.state_bytes_per_sequence for share in shares)
    page = sum(share.cache_bytes_per_token for share in shares) * PAGE_TOKENS
    snapshots = max(size // 2 // state, _LEAST_SNAPSHOTS if asked is None else 0) if state else 0
    return (size // 2 if state else size) // page if page else pages_for(_SHARED_TOKENS), snapshots


def _states_that_fit(share: Share, context: int, most: int) -> int:
    """What one whole sequence leaves goes half to slots and snapshots, and half to more pages."""
    if share.device.memory is None:
        return most
    left = share.device.memory - share.bytes_for(pages_for(context) * PAGE_TOKENS)
    return min(most, 1 + left // 2 // share.state_bytes_per_sequence)
