"""The modules that a folder's config must account for, and what to tell the user about them."""

from skerry.formats import format_name
from skerry.layers.decoder import find
from skerry.models import Model
from skerry.ops import Linear
from skerry.ops.attention import LatentHeads
from skerry.progress import counted
from skerry.quantization.exports.folders.dialect import Dialect, Listed
from skerry.quantization.exports.folders.planner import KERNEL_GROUPS, FolderPlanner, Schemes
from skerry.quantization.exports.folders.units import module_names


def listed_modules(model: Model, schemes: Schemes) -> list[Listed]:
    """Every product that a reader might take for quantized."""
    listed = [
        Listed(
            module_names(model, unit.weights),
            scheme,
            sum(w.size for w in unit.weights),
            unit.role == "expert",
            unit.name,
        )
        for unit, scheme in schemes.items()
    ]
    decoder, in_units = model.decoder, {weight for unit in schemes for weight in unit.weights}
    products = [linear.weight for linear in find(decoder, Linear)] + [each.keys for each in find(decoder, LatentHeads)]
    plain = module_names(model, (w for w in products if w not in in_units and w is not decoder.embed.table))
    if decoder.head.projection.weight not in in_units:
        plain.append("lm_head")
    return [*listed, Listed(plain, None), *_skipped(model)]


def _skipped(model: Model) -> list[Listed]:
    used = {name for weight in model.decoder.weights for name in model.origin(weight).tensors}
    names = [name for name, part in model.stored_tensors.items() if name not in used and len(part.shape) > 1]
    experts = dict.fromkeys(f"{name.partition('.experts.')[0]}.experts" for name in names if ".experts." in name)
    others = [name.removesuffix(".weight") for name in names if ".experts." not in name]
    return [Listed(list(experts), None, are_experts=True), Listed(others, None)]


def caveats(model: Model, dialect: Dialect, planner: FolderPlanner, schemes: Schemes) -> list[str]:
    notes, quantized = [], {unit: scheme for unit, scheme in schemes.items() if scheme}
    if planner.usual != planner.asked:
        notes.append(
            f"Groups of {planner.asked.group} do not divide the rows, so the model takes {format_name(planner.usual)}."
        )
    if unfit := [unit for unit in schemes if unit not in quantized and planner.has_odd_shape(unit)]:
        notes.append(f"Left unquantized for their shapes: {counted(len(unfit), 'module')}, such as {unfit[0].name}.")
    for unit, scheme in quantized.items():
        if scheme.group and (scheme.group not in KERNEL_GROUPS or any(n % scheme.group for _, n in unit.shapes)):
            notes.append("vLLM's kernels need groups of 32, 64 or 128 that divide the rows.")
            break
    loads_experts = dialect.transformers_unpacks and not model.experts_stay_fused
    if not loads_experts and any(unit.role == "expert" for unit in quantized):
        notes.append(
            "transformers by itself cannot load these quantized experts, and leaves them random. "
            "Skerry's docs/exports.md lists the readers that can."
        )
    return notes + dialect.caveats(listed_modules(model, schemes))
