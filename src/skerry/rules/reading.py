"""Reading a rule file, and fitting its rules to a model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Protocol

from skerry.rules.rule import Rule
from skerry.weights import Weight


class _Tree(Protocol):
    @property
    def weights(self) -> Sequence[Weight]: ...


class Subject(Protocol):
    """What rules need to know of a `models.Model`."""

    @property
    def architecture(self) -> str: ...

    @property
    def decoder(self) -> _Tree: ...


@dataclass(frozen=True)
class RuleFile:
    """Checked as far as it can be without a model."""

    rules: tuple[Rule, ...] = ()

    def rules_for(self, model: Subject | None) -> list[Rule]:
        return list(self.rules)


def read_rule_file(path: str | os.PathLike[str], device_map: Mapping[str, str] = MappingProxyType({})) -> RuleFile:
    from skerry.rules.document import read_document  # brings YAML, which most runs do without
    from skerry.rules.schema import read_rule

    root = read_document(Path(os.path.expanduser(path)))  # noqa: PTH111
    if root.value is not None and not isinstance(root.value, list):
        raise root.error("A rule file is a YAML list. Start each rule with a dash, as in `- match: {role: expert}`.")
    return RuleFile(tuple(rule for node in root.value or () for rule in read_rule(node, device_map)))


def read_rules(path: str | os.PathLike[str], model: Subject | None = None) -> list[Rule]:
    """Give the `model` wherever there is one: a KTransformers file has no meaning without it."""
    return read_rule_file(path).rules_for(model)
