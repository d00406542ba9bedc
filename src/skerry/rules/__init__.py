"""The rule language: what a rule matches and sets, and llama.cpp's named mixes written in it."""

from skerry.rules.mixes import SCHEMES, Proportions, holds_values, mix_rules, scheme_named
from skerry.rules.rule import Match, Rule, deciding_rule

__all__ = ["SCHEMES", "Match", "Proportions", "Rule", "deciding_rule", "holds_values", "mix_rules", "scheme_named"]
