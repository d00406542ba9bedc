"""How long a context, and how large a cache, fit beside a model's weights."""

from skerry.cache.layout import PAGE_TOKENS, pages_for
from skerry.cache.state import RecurrentState
from skerry.errors import SkerryError
from skerry.executor import Limits
from skerry.layers.decoder import Decoder, find

STEP_TOKENS = 512
BATCH_SEQUENCES = 64  # of one `generate_batch` that run at a time
WORKING_BYTES = 300 << 20  # the interpreter, the tokenizer and a step's activations
_SHARED_TOKENS = 1 << 17  # what concurrent sequences may hold together, unless one context is longer
_PREFIX_BYTES = 2 << 30  # that are kept for later prompts by default, or a quarter of the spare memory if that is less
_LEAST_SNAPSHOTS = 4  # by default; one turn of a chat may leave three


def size_text(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.2f} GiB"
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def state_bytes_per_sequence(decoder: Decoder) -> int:
    return sum(state.bytes_per_sequence for state in find(decoder, RecurrentState))


def tokens_that_fit(decoder: Decoder, weight_bytes: int, memory: int | None, sequences: int = 1) -> int:
    """Beside the recurrent state of that many sequences."""
    unbounded = max(decoder.context, _SHARED_TOKENS)
    if memory is None:
        return unbounded
    spare = memory - weight_bytes - WORKING_BYTES - sequences * state_bytes_per_sequence(decoder)
    if spare < 0:
        return 0
    if not decoder.cache_bytes_per_token:
        return unbounded
    return spare // (decoder.cache_bytes_per_token * PAGE_TOKENS) * PAGE_TOKENS


def check_context(decoder: Decoder, context: int | None) -> None:
    if context and context > decoder.context:
        raise SkerryError(
            f"A context of {context} tokens is more than the {decoder.context} that this model allows. "
            "Give a smaller --context, or none."
        )


def plan_limits(decoder: Decoder, context: int | None, memory: int | None, prefix_bytes: int | None = None) -> Limits:
    """With no `context`, the model's own, or as much of it as fits."""
    weight_bytes = sum(weight.nbytes for weight in decoder.weights if not weight.stays_in_file)
    room = tokens_that_fit(decoder, weight_bytes, memory)
    if memory is not None and not room:
        working = WORKING_BYTES + state_bytes_per_sequence(decoder)
        raise SkerryError(
            f"The model needs {size_text(weight_bytes)} for its weights and {size_text(working)} to work in, "
            f"plus its cache, and there is {size_text(memory)} of memory. Ask for a smaller --scheme, such as Q4_K_M."
        )
    check_context(decoder, context)
    if context and context > room:
        raise SkerryError(
            f"A context of {context} tokens needs {size_text(context * decoder.cache_bytes_per_token)} of cache, and "
            f"only {room} tokens fit in memory beside the weights. Give a smaller --context, or none."
        )
    context = context or min(decoder.context, room)
    wanted = max(pages_for(context), min(BATCH_SEQUENCES * pages_for(context), pages_for(_SHARED_TOKENS)))
    spare = None if memory is None else memory - weight_bytes - WORKING_BYTES
    cached_pages, snapshots = _prefixes_wanted(decoder, prefix_bytes, spare)
    states = _states_that_fit(decoder, context, spare, BATCH_SEQUENCES + snapshots)
    snapshots = min(snapshots, max(states // 2, states - BATCH_SEQUENCES))
    slots = min(BATCH_SEQUENCES, states - snapshots)
    room = tokens_that_fit(decoder, weight_bytes, memory, slots + snapshots)
    pages = min(max(wanted, cached_pages if prefix_bytes else 0), pages_for(room))
    return Limits(STEP_TOKENS, context, pages, slots, cached_pages, prefix_bytes is None, snapshots)


def _prefixes_wanted(decoder: Decoder, asked: int | None, spare: int | None) -> tuple[int, int]:
    """Pages and snapshots. Where there is recurrent state, each get half of the bytes."""
    size = asked if asked is not None else _PREFIX_BYTES if spare is None else min(_PREFIX_BYTES, spare // 4)
    state, page = state_bytes_per_sequence(decoder), decoder.cache_bytes_per_token * PAGE_TOKENS
    snapshots = max(size // 2 // state, _LEAST_SNAPSHOTS if asked is None else 0) if state else 0
    return (size // 2 if state else size) // page if page else pages_for(_SHARED_TOKENS), snapshots


def _states_that_fit(decoder: Decoder, context: int, spare: int | None, most: int) -> int:
    """What one whole sequence leaves of the `spare` bytes goes half to slots and snapshots, and half to more pages."""
    state = state_bytes_per_sequence(decoder)
    if not state:
        return 0
    if spare is None:
        return most
    left = spare - state - pages_for(context) * PAGE_TOKENS * decoder.cache_bytes_per_token
    return min(most, 1 + left // 2 // state)
