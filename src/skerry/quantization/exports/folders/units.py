"""Which of a model's matrices a folder may quantize, and which of them must be treated alike."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from types import MappingProxyType

from skerry.layers.decoder import find
from skerry.layers.delta import DeltaAttention
from skerry.layers.indexed_attention import IndexedAttention
from skerry.models import Model
from skerry.models.tensors import unwrapped
from skerry.ops import Linear
from skerry.weights import Weight, row_count

_ROLES = ("attention", "expert", "shared_expert", "mlp", "head")

# What vLLM makes one product of, by its name there. Each is joined in the order given, so Kimi's comes first.
_FUSED = MappingProxyType(
    {
        "in_proj_qkvgfab": ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"),
        "qkv_proj": ("q_proj", "k_proj", "v_proj"),
        "gate_up_proj": ("gate_proj", "up_proj"),
        "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
        "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    }
)


@dataclass(frozen=True, eq=False)
class Unit:
    """Weights that readers need in one format: a module, several that they fuse, or all of a layer's experts."""

    name: str  # of the module that they make, in a text model
    weights: tuple[Weight, ...]
    shapes: tuple[tuple[int, int], ...]  # of the matrices as a folder holds them

    @property
    def role(self) -> str:
        return self.weights[0].role


def quantizable_units(model: Model) -> list[Unit]:
    """As in other tools' folders, tables, routers, and the small products that steer a layer's memory are left out."""
    decoder = model.decoder
    steering = [linear for layer in find(decoder, DeltaAttention) for linear in layer.controls]
    steering += [each for layer in find(decoder, IndexedAttention) for each in (layer.index_query, layer.index_key)]
    barred = {decoder.embed.table, *(linear.weight for linear in steering)}
    weights = [linear.weight for linear in find(decoder, Linear) if linear.weight.role in _ROLES]
    names = {weight.name.removesuffix(".weight") for weight in weights}
    members: dict[str, list[Weight]] = defaultdict(list)
    for weight in weights:
        members[_fused_name(weight, names)].append(weight)
    return [
        Unit(name, tuple(group), tuple(_shape(model, weight) for weight in group))
        for name, group in members.items()
        if barred.isdisjoint(group)
    ]


def _fused_name(weight: Weight, modules: set[str]) -> str:
    module = weight.name.removesuffix(".weight")
    parent, _, leaf = module.rpartition(".")
    if weight.role == "expert":
        return parent
    for fused, leaves in _FUSED.items():
        if leaf in leaves and all(f"{parent}.{each}" in modules for each in leaves):
            return f"{parent}.{fused}"
    return module


def _shape(model: Model, weight: Weight) -> tuple[int, int]:
    if weight.role == "expert":
        return weight.shape[-2], weight.shape[-1]
    return row_count(model.stored_tensors[model.origin(weight).tensors[0]]), weight.shape[-1]


def expert_module(model: Model, weight: Weight, expert: int) -> str:
    """What a folder calls one expert's share of a stacked weight or bias."""
    name = model.origin(weight).name
    each = name.each_expert or name.huggingface.replace("experts.", "experts.{expert}.")
    return _block(model, weight) + each.format(expert=expert)


def module_names(model: Model, weights: Iterable[Weight]) -> list[str]:
    """Every name by which a reader may know these weights' modules. For experts, it is their common parent's."""
    names: list[str] = []
    for weight in weights:
        origin, block = model.origin(weight), _block(model, weight)
        spellings = [block + each for each in (origin.name.huggingface, *origin.name.aliases)]
        if weight.role == "expert":
            spellings += [block + each for each in origin.name.also if isinstance(each, str)]
            names += (f"{each.partition('.experts.')[0]}.experts" for each in spellings if ".experts." in each)
        else:
            stored = origin.tensors[0].removesuffix(".weight")
            names += [stored, *spellings] if weight.layer is not None and stored in spellings else [stored]
    return list(dict.fromkeys((*names, *map(unwrapped, names))))


def _block(model: Model, weight: Weight) -> str:
    """How the checkpoint's names in the weight's layer start."""
    start, layer, _ = model.origin(weight).tensors[0].partition(f"layers.{weight.layer}.")
    return start + layer
