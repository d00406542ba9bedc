"""Finding the weights of one model that each of Skerry's own rules takes, and saying why a rule takes none."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from skerry.errors import nearest
from skerry.rules.rule import Match, Rule
from skerry.rules.spellings import HEAD, expert_modules, is_called, tied_head
from skerry.rules.subject import Fitted, Patience, Remark, Subject, blaming
from skerry.weights import Weight


@dataclass(frozen=True)
class OwnRules:
    rules: tuple[Rule, ...] = ()

    def fit(self, model: Subject) -> Fitted:
        finder, fitted, unmatched, remarks = _Finder(model), [], [], []
        for rule in self.rules:
            with blaming(rule.origin):
                found = finder.weights(rule.match)
            if found:
                role = rule.match.role if all(weight.role == rule.match.role for weight in found) else None
                fitted.append(replace(rule, match=Match(role=role, among=frozenset(weight.name for weight in found))))
            else:
                unmatched.append(rule)
        working = {(rule.origin, replace(rule, match=Match())) for rule in fitted}
        for rule in unmatched:
            with blaming(rule.origin):
                if (rule.origin, replace(rule, match=Match())) not in working:
                    remarks.append(Remark(rule.origin, f"matches nothing: {finder.reason(rule.match)}"))
                elif slip := finder.unknown_name(rule.match):  # any item of a list will do
                    remarks.append(Remark(rule.origin, f"has a pattern that matches nothing: {slip}"))
        return Fitted(tuple(fitted), tuple(dict.fromkeys(remarks)))


class _Finder:
    def __init__(self, model: Subject) -> None:
        self._architecture, self._patience = model.architecture, Patience()
        weights = model.decoder.weights
        self._views = {weight: weight for weight in weights}  # from how a rule may see a weight to the weight
        if table := tied_head(weights):
            self._views[replace(table, name=f"{HEAD}.weight", gguf_name="output.weight", role="head")] = table

    def weights(self, match: Match) -> list[Weight]:
        self._patience.check()
        views = list(filter(replace(match, name=None, regex=None).holds_for, self._views))
        for pattern in (Match(name=match.name), Match(regex=match.regex)):
            if pattern != Match():
                views = [view for view in views if is_called(view, self._architecture, partial(self._fits, pattern))]
        return [self._views[view] for view in views]

    def _fits(self, pattern: Match, name: str) -> bool:
        if pattern.regex:  # a weight has a name for each expert, and each search may be slow
            self._patience.check()
        return pattern.fits_name(name)

    def reason(self, match: Match) -> str:
        views = list(self._views)
        if match.role and not self.weights(Match(role=match.role)):
            roles = dict.fromkeys(view.role for view in views)
            return f"the model has no {match.role}. Its roles are {', '.join(roles)}."
        if match.layers is not None and not self.weights(Match(layers=match.layers)):
            return f"the model's layers are 0-{max(view.layer or 0 for view in views)}."
        return self.unknown_name(match) or "no weight meets all of its conditions at once."

    def unknown_name(self, match: Match) -> str | None:
        views = list(self._views)
        for pattern, alone in ((match.name, Match(name=match.name)), (match.regex, Match(regex=match.regex))):
            if pattern and not self.weights(alone):
                if any(self._fits(alone, f"{each}.weight") for view in views for each in expert_modules(view)):
                    return "a layer's experts share their settings, so a pattern must take all of them."
                return f"no weight is called {pattern[:80]}.{nearest_name(pattern, [view.name for view in views])}"
        if match.gguf_name and not self.weights(Match(gguf_name=match.gguf_name)):
            names = [view.gguf_name for view in views]
            return f"no weight is called {match.gguf_name[:80]}.{nearest_name(match.gguf_name, names)}"
        return None


def nearest_name(pattern: str, names: Sequence[str]) -> str:
    """The pattern's words are compared with every run of as many words in a name."""
    words = re.findall(r"[A-Za-z][A-Za-z0-9_]+", pattern)[:8]
    known = {word for name in names for word in name.split(".")}
    layers = [int(found[1]) for name in names if (found := re.match(r"(?:model\.layers|blk)\.([0-9]+)", name))]
    if layers and known.issuperset(words) and re.search(r"(layers|blk)[^A-Za-z]*[0-9]", pattern):
        return f" The model's layers are 0-{max(layers)}."
    runs: dict[str, str] = {}
    for name in names:
        own = [word for word in name.split(".") if not word.isdigit()]
        for first, count in itertools.product(range(len(own)), (len(words), 1)):
            runs.setdefault(".".join(own[first : first + count]), name)
    return f" The nearest name is {runs[near]}." if (near := nearest(".".join(words), runs)) else ""
