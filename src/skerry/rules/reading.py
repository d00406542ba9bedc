"""Reading a rule file, and fitting its rules to a model."""

import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Protocol

from skerry.rules.subject import Fitted, Subject
from skerry.user_files import user_path


class RuleFile(Protocol):
    """Checked as far as it can be without a model."""

    def fit(self, model: Subject) -> Fitted: ...


def read_rule_file(path: str | os.PathLike[str], device_map: Mapping[str, str] = MappingProxyType({})) -> RuleFile:
    """It is KTransformers' if its rules have `replace`."""
    from skerry.rules import document, fitting, ktransformers, schema  # with YAML, which most runs do without

    root = document.read_document(user_path("rules", path))
    nodes = [] if root.value is None else root.value
    if not isinstance(nodes, list):
        raise root.error("A rule file is a YAML list. Start each rule with a dash, as in `- match: {role: expert}`.")
    if any("replace" in node.entries("A rule") for node in nodes):
        injections = (ktransformers.read_injection(node, device_map) for node in nodes)
        return ktransformers.Injections(tuple(injections))
    return fitting.OwnRules(schema.read_own_rules(nodes, device_map))
