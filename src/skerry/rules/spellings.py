"""The other Hugging Face names of a weight, where Skerry stacks or splits what checkpoints store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from skerry.weights import Weight

HEAD = "lm_head"
_NUMBERED = MappingProxyType({"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"})  # in Mixtral's experts


@dataclass(frozen=True)
class _Fusion:
    whole: str
    parts: tuple[str, ...]
    architecture: str | None = None  # if it is only in one


_FUSIONS = (
    _Fusion("self_attn.kv_b_proj", ("self_attn.k_b_proj", "self_attn.v_b_proj")),
    _Fusion("linear_attn.in_proj_qkvz", ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"), "qwen3_next"),
    _Fusion("indexer.index_qk_proj", ("indexer.q_proj", "indexer.k_proj")),
    _Fusion("input_linear", ("experts.gate_proj", "experts.up_proj"), "granitemoe"),
    _Fusion("output_linear", ("experts.down_proj",), "granitemoe"),
    _Fusion("experts.gate_up_proj", ("experts.gate_proj", "experts.up_proj")),
)


def module_of(weight: Weight) -> str:
    return weight.name.rpartition(".")[0]


def fused_modules(module: str, architecture: str) -> list[tuple[str, list[str]]]:
    """Each module of which this one is a part, with all of its parts."""
    return [
        (block + fusion.whole, [block + each for each in fusion.parts])
        for fusion in _FUSIONS
        for part in fusion.parts
        if module.endswith(f".{part}") and fusion.architecture in (None, architecture)
        for block in [module.removesuffix(part)]
    ]


def expert_modules(weight: Weight) -> list[str]:
    """For stacked experts, the module of each. The list is empty for any other weight."""
    block, experts, part = module_of(weight).partition(".experts.")
    part = _NUMBERED.get(part, part) if block.endswith("block_sparse_moe") else part
    return [f"{block}{experts}{index}.{part}" for index in range(weight.shape[0] if experts else 0)]


def tied_head(weights: Sequence[Weight]) -> Weight | None:
    """The embedding, if it serves as the head too."""
    has_head = any(weight.name == f"{HEAD}.weight" for weight in weights)
    return None if has_head else next((weight for weight in weights if weight.role == "embedding"), None)


def is_called(weight: Weight, architecture: str, fits: Callable[[str], bool]) -> bool:
    """A pattern may give the tensor's name or its module's. It must take all of the experts to take any."""
    module, _, suffix = weight.name.rpartition(".")

    def names(module: str) -> bool:
        return fits(f"{module}.{suffix}") or (suffix in ("weight", "bias") and fits(module))

    if names(module):
        return True
    # *up_proj* fits gate_up_proj too, and is not meant for the gate.
    if any(names(whole) and not any(map(names, parts)) for whole, parts in fused_modules(module, architecture)):
        return True
    block, experts, part = module.partition(".experts.")
    spellings = {part, _NUMBERED.get(part, part)} if block.endswith("block_sparse_moe") else {part}
    each = range(weight.shape[0])
    return bool(experts) and any(all(names(f"{block}{experts}{index}.{way}") for index in each) for way in spellings)
