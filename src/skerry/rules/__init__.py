"""The rule language: what a rule matches and sets, and llama.cpp's named mixes written in it."""

from skerry.rules.mixes import SCHEMES, Proportions, holds_values, mix_rules, projects_down, scheme_named
from skerry.rules.reading import RuleFile, read_rule_file
from skerry.rules.rule import Match, Rule, deciding_rule
from skerry.rules.schemes import any_scheme_named, grouped_rules
from skerry.rules.subject import Fitted, Remark
from skerry.rules.writing import write_formats

__all__ = [
    "SCHEMES",
    "Fitted",
    "Match",
    "Proportions",
    "Remark",
    "Rule",
    "RuleFile",
    "any_scheme_named",
    "deciding_rule",
    "grouped_rules",
    "holds_values",
    "mix_rules",
    "projects_down",
    "read_rule_file",
    "scheme_named",
    "write_formats",
]
