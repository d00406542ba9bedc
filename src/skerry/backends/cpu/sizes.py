"""The largest sizes that the kernels take, which keep working space for them or unroll over them."""

from skerry.backends.cpu.kernels.index import MOST_BLOCKS, IndexShape
from skerry.errors import SkerryError
from skerry.layers.decoder import Layer, find
from skerry.ops import Convolution, DeltaRule, Heads, Routing, limits


def check_sizes(blocks: tuple[Layer, ...]) -> None:
    """Each limit is several times what any published model needs."""
    for routing in find(blocks, Routing):
        _check("experts in a layer", routing.experts, limits.MOST_EXPERTS)
        _check("active experts", routing.active, limits.MOST_ACTIVE_EXPERTS)
    for heads in find(blocks, Heads):
        _check("channels in a head", heads.cache.head_size, limits.MOST_HEAD_CHANNELS)
        _check("query heads for each key head", heads.queries // heads.cache.heads, 256)
    for rule in find(blocks, DeltaRule):
        _check("delta-rule heads in a layer", rule.state.shape[0], limits.MOST_DELTA_HEADS)
        _check("channels in a delta-rule head", max(rule.state.shape[1:]), limits.MOST_HEAD_CHANNELS)
    for convolution in find(blocks, Convolution):
        _check("taps in a convolution", convolution.taps, limits.MOST_TAPS)
        _check("convolved channels", convolution.state.shape[1], 1 << 20)


def check_index(shape: IndexShape, context: int) -> None:
    _check("index heads", shape.heads, limits.MOST_INDEX_HEADS)
    _check("channels in an index head", shape.size, limits.MOST_HEAD_CHANNELS)
    _check("indexed blocks in this context", context // shape.block_tokens, MOST_BLOCKS)
    if 2 * shape.pairs > shape.size:
        raise SkerryError(f"The model rotates {2 * shape.pairs} channels, but its index heads have {shape.size}.")


def _check(what: str, found: int, most: int) -> None:
    if found > most:
        raise SkerryError(f"The model has {found} {what}, and the CPU kernels take at most {most}.")
