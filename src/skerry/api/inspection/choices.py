"""A plan's formats, dumps and memory as lines for people, with the rule behind each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from skerry.formats import Format, GroupedFormat, GroupedScheme, format_name
from skerry.models import Model
from skerry.planning import format_rules
from skerry.planning.placement import Share
from skerry.rules import Rule, deciding_rule
from skerry.rules.layer_ranges import Layers
from skerry.weights import Weight


@dataclass(frozen=True)
class FormatChoice:
    role: str
    layers: str
    format: str
    tensors: int
    bytes: int
    rule: str | None  # the file and line; None where the scheme or the checkpoint decides
    reason: str


@dataclass(frozen=True)
class DumpChoice:
    role: str
    layers: str
    folder: str
    rule: str


@dataclass(frozen=True)
class DeviceMemory:
    device: str
    weight_bytes: int  # with the pool in place of the experts, if there is one
    pool_bytes: int | None
    working_bytes: int
    cache_bytes_per_token: int
    full_context_bytes: int  # all of it, with one sequence at the full context
    available_bytes: int | None


def format_choices(
    model: Model, scheme: str | None, rules: Sequence[Rule], plan: Mapping[Weight, Format], sizes: Mapping[Weight, int]
) -> list[FormatChoice]:
    lines = defaultdict(list)
    for weight, rule in format_rules(model, scheme, rules).items():
        origin = (rule.origin if rule else "") or None
        reason = (origin or f"the scheme {scheme}") + _departure(rule, plan[weight]) if rule else "as stored"
        lines[weight.role, plan[weight].name, origin, reason].append(weight)
    return [
        FormatChoice(role, _layers(weights), format, len(weights), sum(sizes[w] for w in weights), origin, reason)
        for (role, format, origin, reason), weights in lines.items()
    ]


def dump_choices(weights: Sequence[Weight], rules: Sequence[Rule]) -> list[DumpChoice]:
    lines = defaultdict(list)
    for weight in weights:
        if rule := deciding_rule(rules, weight, "dump"):
            lines[weight.role, str(rule.dump), rule.origin].append(weight)
    return [DumpChoice(role, _layers(dumped), folder, origin) for (role, folder, origin), dumped in lines.items()]


def device_memory(share: Share, context: int) -> DeviceMemory:
    return DeviceMemory(
        share.device.name,
        share.weight_bytes,
        share.pool_bytes,
        share.working_bytes,
        share.cache_bytes_per_token,
        share.bytes_for(context),
        share.device.memory,
    )


def _departure(rule: Rule, given: Format) -> str:
    if isinstance(given, GroupedFormat) and given.input_rounding:
        return "; the checkpoint's static scales" if given.input_rounding.static else "; a scale for each token"
    if rule.format is None or isinstance(rule.format, GroupedScheme) or rule.format is given:
        return ""
    return f"; blocks of {format_name(rule.format)} do not divide the rows"


def _layers(weights: Sequence[Weight]) -> str:
    return str(Layers.of({weight.layer for weight in weights if weight.layer is not None})).replace(" ", "")
