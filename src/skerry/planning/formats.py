"""Which number format each weight takes."""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

from skerry.formats import F16, FORMATS, Format
from skerry.models import Model
from skerry.rules import Proportions, Rule, deciding_rule, holds_values, mix_rules, scheme_named
from skerry.weights import Weight

# What llama-quantize gives a row that blocks of 256 do not divide.
_NARROWER = MappingProxyType(
    {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
)


def plan_formats(model: Model, scheme: str | None) -> Mapping[Weight, Format]:
    """A format for every weight, in the model's order. With no scheme, each stays as it is stored."""
    rules: list[Rule] = []
    if scheme is not None:
        rules = [*model.quantization_rules(scheme_named(scheme)), *mix_rules(scheme, _proportions(model))]
    plan = {}
    for weight in model.decoder.weights:
        rule = deciding_rule(rules, weight, "format")
        plan[weight] = _fitting(rule.format, weight.shape[-1]) if rule and rule.format else weight.format
    return plan


def _proportions(model: Model) -> Proportions:
    """As llama-quantize sees the model: by its GGUF header, and by the first layer where that has a list."""
    decoder, header = model.decoder, model.gguf_settings()
    queries, cached = (int(np.ravel(header.get(f"attention.head_count{kind}", 0))[0]) for kind in ("", "_kv"))
    return Proportions(
        layers=len(decoder.blocks),
        value_layers=tuple(weight.layer or 0 for weight in decoder.weights if holds_values(weight)),
        query_group=queries // cached if cached else 0,
        experts=header.get("expert_count", 0),
        tied_head=decoder.head.projection.weight is decoder.embed.table,
    )


def _fitting(wanted: Format, columns: int) -> Format:
    choices = (wanted, FORMATS[_NARROWER[wanted.name]] if wanted.name in _NARROWER else wanted, F16)
    return next(format for format in choices if columns % format.block == 0)
