"""Which number format each weight takes."""

from collections.abc import Mapping
from types import MappingProxyType

from skerry.formats import F16, FORMATS, Format
from skerry.layers.attention import Attention
from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts
from skerry.models import Model
from skerry.rules import Proportions, deciding_rule, mix_rules
from skerry.weights import Weight

# What llama-quantize gives a row that blocks of 256 do not divide.
_NARROWER = MappingProxyType(
    {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
)


def plan_formats(model: Model, scheme: str | None) -> Mapping[Weight, Format]:
    """A format for every weight, in the model's order. With no scheme, each stays as it is stored."""
    rules = [] if scheme is None else mix_rules(scheme, _proportions(model.decoder))
    plan = {}
    for weight in model.decoder.weights:
        rule = deciding_rule(rules, weight, "format")
        plan[weight] = _fitting(rule.format, weight.shape[-1]) if rule and rule.format else weight.format
    return plan


def _proportions(decoder: Decoder) -> Proportions:
    heads = find(decoder, Attention)[0].heads
    return Proportions(
        layers=len(decoder.blocks),
        query_group=heads.queries // heads.cache.heads,
        experts=max((layer.routing.experts for layer in find(decoder, RoutedExperts)), default=0),
        tied_head=decoder.head.projection.weight is decoder.embed.table,
    )


def _fitting(wanted: Format, columns: int) -> Format:
    choices = (wanted, FORMATS[_NARROWER.get(wanted.name, wanted.name)], F16)
    return next(format for format in choices if columns % format.block == 0)
