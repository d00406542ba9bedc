"""Schemes of both families: llama.cpp's mixes, and those such as W4A16 that give one format to the blocks' matrices."""

from skerry.formats import GroupedScheme, format_name, grouped_scheme_named
from skerry.formats.names import GROUPED_NAMES
from skerry.rules.mixes import scheme_named
from skerry.rules.rule import Match, Rule
from skerry.weights import Role

_MULTIPLIED: tuple[Role, ...] = ("attention", "expert", "shared_expert", "mlp")


def any_scheme_named(name: str) -> str:
    """The usual spelling of a scheme of either family."""
    if grouped := grouped_scheme_named(name):
        return next((short for short in GROUPED_NAMES if grouped_scheme_named(short) == grouped), format_name(grouped))
    return scheme_named(name, GROUPED_NAMES)


def grouped_rules(scheme: GroupedScheme) -> list[Rule]:
    """As in GPTQ, AWQ and compressed-tensors checkpoints, the embedding, the head and routers are left alone."""
    return [Rule(Match(role=role), scheme) for role in _MULTIPLIED]
