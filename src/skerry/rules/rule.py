"""A rule picks out weights and gives them settings. For each setting, the first matching rule that gives it wins."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from skerry.formats import Format, GroupedScheme
from skerry.patterns import regex_finds
from skerry.weights import Role, Weight

Setting = Literal["format", "generate_device", "prefill_device", "prefill_threshold", "dump", "node"]


@dataclass(frozen=True)
class Match:
    """Every condition that is given must hold, so `Match()` takes all weights."""

    role: Role | None = None
    name: str | None = None  # a glob on the Hugging Face name
    regex: str | None = None  # searched for in the Hugging Face name
    gguf_name: str | None = None  # a glob on the GGUF name, which is the same in every architecture
    layers: Container[int] | None = None
    stored: Format | None = None  # the format in which the checkpoint has all of the weight
    vector: bool | None = None  # whether the weight is a single row
    among: frozenset[str] | None = None  # Hugging Face names, in full

    def holds_for(self, weight: Weight) -> bool:
        return (
            (self.role is None or weight.role == self.role)
            and (self.among is None or weight.name in self.among)
            and (self.layers is None or (weight.layer is not None and weight.layer in self.layers))
            and (self.vector is None or self.vector == (weight.size == weight.shape[-1]))
            and (self.stored is None or all(part.format == self.stored for part in weight.parts))
            and (self.gguf_name is None or fnmatchcase(weight.gguf_name, self.gguf_name))
            and self.fits_name(weight.name)
        )

    def fits_name(self, name: str) -> bool:
        return (self.name is None or fnmatchcase(name, self.name)) and (
            self.regex is None or regex_finds(self.regex, name)
        )


@dataclass(frozen=True)
class Rule:
    """A setting that is None is left to later rules."""

    match: Match
    format: Format | GroupedScheme | None = None
    generate_device: str | None = None  # such as cpu, cuda or cuda:1
    prefill_device: str | None = None
    prefill_threshold: int | None = None  # only prompts of more tokens than this use `prefill_device`
    dump: Path | None = None  # a folder
    node: str | None = None  # of a cluster: its name, its host's name or its address
    origin: str = field(default="", compare=False)  # the file and line, for messages


def deciding_rule(rules: Iterable[Rule], weight: Weight, setting: Setting) -> Rule | None:
    return next((rule for rule in rules if getattr(rule, setting) is not None and rule.match.holds_for(weight)), None)
