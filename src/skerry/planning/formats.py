"""Which number format each weight takes."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np

from skerry.errors import SkerryError
from skerry.formats import F16, FORMATS, Format, GroupedFormat, GroupedScheme, format_name, grouped_scheme_named
from skerry.models import Model
from skerry.planning.suitability import Suitability
from skerry.rules import (
    Proportions,
    Rule,
    deciding_rule,
    grouped_rules,
    holds_values,
    mix_rules,
    projects_down,
    scheme_named,
)
from skerry.weights import Weight

# What llama-quantize gives a row that blocks of 256 do not divide.
_NARROWER = MappingProxyType(
    {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
    | dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"), "IQ4_NL")
)


def plan_formats(
    model: Model, scheme: str | None, rules: Sequence[Rule] = ()
) -> Mapping[Weight, Format | GroupedScheme]:
    """A format for every weight, in the model's order: by `rules`, else by the scheme, else as it is stored."""
    plan: dict[Weight, Format | GroupedScheme] = {}
    for weight, rule in format_rules(model, scheme, rules).items():
        wanted = rule.format if rule else None
        if wanted is None or isinstance(wanted, GroupedScheme):
            plan[weight] = wanted or weight.format
        else:
            plan[weight] = _fitting(wanted, weight.shape[-1])
    return plan


def format_rules(model: Model, scheme: str | None, rules: Sequence[Rule] = ()) -> dict[Weight, Rule | None]:
    """The rule that decides each weight's format. One of `rules` passes over the weights that it does not suit."""
    mix: list[Rule] = []
    if grouped := scheme and grouped_scheme_named(scheme):
        rules = [*rules, *grouped_rules(grouped)]
    elif scheme is not None:
        mix = [*model.quantization_rules(scheme_named(scheme)), *mix_rules(scheme, _proportions(model))]
    suitability, weights = Suitability(model.decoder), model.decoder.weights
    asked: dict[Weight, Rule] = {}
    for rule in rules:
        asked = dict.fromkeys(suitability.suited(rule), rule) | asked
    return {weight: asked.get(weight) or deciding_rule(mix, weight, "format") for weight in weights}


def gguf_formats(plan: Mapping[Weight, Format | GroupedScheme]) -> dict[Weight, Format]:
    """The same plan, if a GGUF file can hold it."""
    formats: dict[Weight, Format] = {}
    for weight, format in plan.items():
        if isinstance(format, GroupedScheme | GroupedFormat):
            raise SkerryError(
                f"A GGUF file cannot hold {weight.name} as {format_name(format)}. Give it a format such as Q4_K or "
                "Q8_0, or choose another --format."
            )
        formats[weight] = format
    return formats


def _proportions(model: Model) -> Proportions:
    """As llama-quantize sees the model: by its GGUF header, and by the first layer where that has a list."""
    decoder, header = model.decoder, model.gguf_settings()
    queries, cached = (int(np.ravel(header.get(f"attention.head_count{kind}", 0))[0]) for kind in ("", "_kv"))
    downs = sorted((weight.layer or 0, weight.gguf_name) for weight in decoder.weights if projects_down(weight))
    return Proportions(
        layers=len(decoder.blocks),
        value_layers=tuple(weight.layer or 0 for weight in decoder.weights if holds_values(weight)),
        query_group=queries // cached if cached else 0,
        experts=header.get("expert_count", 0),
        tied_head=decoder.head.projection.weight is decoder.embed.table,
        narrow_roles=frozenset(weight.role for weight in decoder.weights if weight.shape[-1] % 256),
        downs=tuple(name for _, name in downs),
    )


def _fitting(wanted: Format, columns: int) -> Format:
    choices = (wanted, FORMATS[_NARROWER[wanted.name]] if wanted.name in _NARROWER else wanted, F16)
    return next(format for format in choices if columns % format.block == 0)
