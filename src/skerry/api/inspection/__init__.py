"""What a model holds and what running it takes, from its headers alone."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from skerry.api.inspection.choices import (
    DeviceMemory,
    DumpChoice,
    FormatChoice,
    device_memory,
    dump_choices,
    format_choices,
)
from skerry.api.load_options import LoadOptions, Source, spread
from skerry.api.placing.capacity import place
from skerry.api.sources import Opened, open_with_options
from skerry.api.starting.reformatting import changed_sizes, format_changes
from skerry.formats import Format
from skerry.layers.cache_format import with_cache_format
from skerry.layers.decoder import find
from skerry.layers.feedforward import RoutedExperts
from skerry.layers.reads import shares_read
from skerry.planning.placement import Choice
from skerry.rules import Remark
from skerry.weights import Weight


@dataclass(frozen=True)
class WeightGroup:
    role: str
    format: str
    tensors: int
    parameters: int
    bytes: int


@dataclass(frozen=True)
class Inspection:
    path: str
    architecture: str
    scheme: str | None  # the one that the sizes are planned for; None is as stored
    layers: int
    experts: int
    active_experts: int
    hidden_size: int
    vocabulary: int
    parameters: int
    active_parameters: int  # that a token is multiplied with
    weight_bytes: int
    unloaded_bytes: int  # of those, the n-gram tables, which stay in their files
    bits_per_weight: float
    bytes_read_per_token: int
    cache_bytes_per_token: int
    state_bytes_per_sequence: int  # of recurrent layers
    trained_context: int
    context: int  # what `load` would give; 0 if the weights do not fit
    device: str
    threads: int
    memory_bytes: int  # with one sequence that has just begun
    full_context_memory_bytes: int
    available_memory_bytes: int | None
    weights: list[WeightGroup]
    formats: list[FormatChoice]
    placement: list[Choice]
    devices: list[DeviceMemory]
    dumps: list[DumpChoice]
    idle_rules: list[Remark]
    refusal: str | None  # why `load` would not fit, and what would


@spread(LoadOptions)
def inspect(model: Source, options: LoadOptions) -> Inspection:
    """Takes `load`'s options. With a scheme or rules it shows what quantizing would give, and quantizes nothing."""
    return inspect_opened(open_with_options(model, options))


def inspect_opened(request: Opened) -> Inspection:
    opened, scheme, rules = request.stored, request.scheme, request.rules
    decoder = with_cache_format(opened.decoder, request.kv)
    changes = format_changes(opened, scheme, request.rules)
    plan = {weight: changes.get(weight, weight.format) for weight in decoder.weights}
    sizes = {weight: weight.nbytes for weight in plan} | changed_sizes(changes)
    shares = shares_read(decoder)
    parameters, weight_bytes = sum(weight.size for weight in plan), sum(sizes.values())
    loaded_bytes = sum(size for weight, size in sizes.items() if not weight.stays_in_file)
    if request.cluster:
        from skerry.api.starting.clustering import plan_on_cluster

        placement, threads = plan_on_cluster(request, request.cluster)
    else:
        placement = place(decoder, opened.checkpoint, request.device, rules, request.asked_context, sizes)
        threads = request.device.threads
    context, memories = placement.context, [share.device.memory for share in placement.shares]
    routings = [layer.routing for layer in find(decoder, RoutedExperts)]
    state_bytes = decoder.state_bytes_per_sequence
    memory_bytes = sum(share.bytes_for(0) for share in placement.shares)
    return Inspection(
        path=str(opened.checkpoint.path),
        architecture=opened.architecture,
        scheme=scheme,
        layers=len(decoder.blocks),
        experts=max((routing.experts for routing in routings), default=0),
        active_experts=max((routing.active for routing in routings), default=0),
        hidden_size=decoder.head.projection.weight.shape[-1],
        vocabulary=decoder.vocabulary,
        parameters=parameters,
        active_parameters=round(sum(weight.size * share for weight, share in shares.items())),
        weight_bytes=weight_bytes,
        unloaded_bytes=weight_bytes - loaded_bytes,
        bits_per_weight=8 * weight_bytes / parameters,
        bytes_read_per_token=round(sum(sizes[weight] * share for weight, share in shares.items())),
        cache_bytes_per_token=decoder.cache_bytes_per_token,
        state_bytes_per_sequence=state_bytes,
        trained_context=decoder.context,
        context=context,
        device=placement.name,
        threads=threads,
        memory_bytes=memory_bytes,
        full_context_memory_bytes=sum(share.bytes_for(context) for share in placement.shares),
        available_memory_bytes=None if None in memories else sum(filter(None, memories)),
        weights=_groups(plan, sizes),
        formats=format_choices(opened, scheme, rules, plan, sizes),
        placement=list(placement.choices),
        devices=[device_memory(share, context) for share in placement.shares],
        dumps=dump_choices(decoder.weights, rules),
        idle_rules=list(request.remarks),
        refusal=placement.refusal,
    )


def _groups(plan: Mapping[Weight, Format], sizes: Mapping[Weight, int]) -> list[WeightGroup]:
    members = defaultdict(list)
    for weight, format in plan.items():
        members[weight.role, format.name].append(weight)
    groups = [
        WeightGroup(role, format, len(weights), sum(w.size for w in weights), sum(sizes[w] for w in weights))
        for (role, format), weights in members.items()
    ]
    return sorted(groups, key=lambda group: -group.bytes)
