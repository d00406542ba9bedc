"""Rules that match something and still decide nothing."""

from collections.abc import Sequence
from typing import get_args

from skerry.formats import format_name
from skerry.models import Model
from skerry.planning.formats import format_rules
from skerry.planning.suitability import Suitability
from skerry.rules import Remark, Rule, deciding_rule
from skerry.rules.rule import Setting


def idle_rules(model: Model, rules: Sequence[Rule]) -> list[Remark]:
    """The rules of one origin count as one."""
    if not rules:
        return []
    weights, suitability = model.decoder.weights, Suitability(model.decoder)
    deciding = list(format_rules(model, None, rules).values())
    for setting in set(get_args(Setting)) - {"format"}:
        giving = [rule for rule in rules if getattr(rule, setting) is not None]
        deciding += [deciding_rule(giving, weight, setting) for weight in weights]
    active = {rule.origin for rule in deciding if rule}
    suited = {rule.origin for rule in rules if suitability.suited(rule)}
    remarks = {}
    for rule in rules:
        if rule.format and rule.origin not in suited:
            example = next((weight.name for weight in weights if rule.match.holds_for(weight)), "none")
            problem = f"gives {format_name(rule.format)} only to weights that cannot take it, such as {example}."
            remarks[rule.origin] = problem
        elif rule.origin not in active:
            remarks[rule.origin] = "has no effect: earlier rules decide all that it sets. Move it above them."
    return [Remark(*remark) for remark in remarks.items()]
