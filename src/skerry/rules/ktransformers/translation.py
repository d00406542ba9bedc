"""Walks a model's modules as KTransformers does, and gives what each weight gets as Skerry's rules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from skerry.errors import SkerryError
from skerry.patterns import regex_finds
from skerry.rules.fitting import nearest_name
from skerry.rules.ktransformers.injections import Injection
from skerry.rules.ktransformers.modules import Module, ModuleTree
from skerry.rules.rule import Match, Rule
from skerry.rules.subject import Fitted, Patience, Remark, Subject, blaming
from skerry.weights import Weight


@dataclass(frozen=True)
class Injections:
    injections: tuple[Injection, ...]

    def fit(self, model: Subject) -> Fitted:
        walk = _Walk(ModuleTree(model), self.injections)
        rules = [*walk.rules(), *_transfer_rules(walk.whole_model, model.decoder.weights)]
        return Fitted(tuple(_with_threshold(rule, walk.whole_model) for rule in rules), tuple(walk.remarks()))


@dataclass(frozen=True)
class _Given:
    """What a module has from its own rule, or else from the nearest module above it. Each is a rule with no match."""

    format: Rule | None = None
    devices: Rule | None = None
    dump: Rule | None = None


class _Walk:
    def __init__(self, tree: ModuleTree, injections: Sequence[Injection]) -> None:
        self._tree, self._injections, self._patience = tree, injections, Patience()
        self._kinds = [None if each.match_class is None else tree.kinds_of(each.match_class) for each in injections]
        self._used: set[int] = set()
        self._given: dict[Weight, tuple[str, _Given]] = {}  # with the module that it came by
        self._as_head: dict[Weight, _Given] = {}  # an embedding's second use
        self.whole_model: Injection | None = None
        self._visit(tree.root, _Given(), True)

    def rules(self) -> Iterator[Rule]:
        """Routers get rules of their own, since a rule that also takes other weights would pass over them."""
        for givens in ({weight: given for weight, (_, given) in self._given.items()}, self._as_head):
            names: dict[tuple[Rule, str, bool], list[str]] = defaultdict(list)
            for weight, given in givens.items():
                for rule in filter(None, (given.format, given.devices, given.dump)):
                    names[rule, rule.origin, weight.role == "router"].append(weight.name)
            yield from (replace(rule, match=Match(among=frozenset(taken))) for (rule, _, _), taken in names.items())

    def remarks(self) -> Iterator[Remark]:
        modules = self._tree.modules.values()
        for index, injection in enumerate(self._injections):
            if injection.ignored:
                yield Remark(injection.origin, f"has kwargs that no operator reads: {', '.join(injection.ignored)}.")
            if index in self._used or any(self._matches(index, module) for module in modules):
                continue
            kinds = self._kinds[index]
            if kinds is not None and not any(module.kind in kinds for module in modules):
                reason = f"no module of this model is a {injection.match_class}."
            else:
                nearest = nearest_name(injection.name or "", list(self._tree.modules))
                reason = f"no {'such ' * (kinds is not None)}module is called {injection.name}.{nearest}"
            yield Remark(injection.origin, f"matches nothing: {reason}")

    def _visit(self, module: Module, given: _Given, matching: bool) -> None:
        candidates = range(len(self._injections) if matching else 0)
        index = next((index for index in candidates if self._matches(index, module)), None)
        injection = None if index is None else self._injections[index]
        if index is not None and injection:
            self._used.add(index)
            given = self._applied(injection, module, given)
            matching = injection.recursive and injection.kind != "experts"  # which reads the experts' weights itself
        for weight in module.weights:
            self._give(weight, module, given)
        for child in module.children:
            if injection and injection.kind == "block of CPU experts" and child.name.endswith(".experts"):
                on_cpu = Rule(Match(), generate_device="cpu", prefill_device="cpu", origin=injection.origin)
                self._visit(child, replace(given, devices=on_cpu), matching)
            else:
                self._visit(child, given, matching)

    def _matches(self, index: int, module: Module) -> bool:
        injection, kinds = self._injections[index], self._kinds[index]
        if kinds is not None and module.kind not in kinds:
            return False
        with blaming(injection.origin):
            self._patience.check()
            return injection.name is None or regex_finds(injection.name, module.name)

    def _applied(self, injection: Injection, module: Module, given: _Given) -> _Given:
        suits = {"linear": module.kind in ("linear", "gate"), "experts": module.name.endswith(".experts")}
        if not suits.get(injection.kind, True):
            raise SkerryError(
                f"The rule at {injection.origin} puts the operator {injection.operator} in place of "
                f"{module.name or 'the whole model'}, which it cannot compute. Narrow its match with a class or a $."
            )
        blank = Rule(Match(), origin=injection.origin)
        if injection.threshold is not None or injection.transfers:
            self.whole_model = self.whole_model or injection
        if injection.kind in suits:
            given = replace(given, format=replace(blank, format=injection.format) if injection.format else None)
        if injection.kind != "model" and (generating := injection.generate_device or injection.prefill_device):
            prompting = injection.prefill_device or generating
            given = replace(given, devices=replace(blank, generate_device=generating, prefill_device=prompting))
        return replace(given, dump=replace(blank, dump=injection.dump)) if injection.dump else given

    def _give(self, weight: Weight, module: Module, given: _Given) -> None:
        first, earlier = self._given.setdefault(weight, (module.name, given))
        if earlier is given or earlier == given:
            return
        if weight.role != "embedding":
            origins = dict.fromkeys(rule.origin for each in (earlier, given) for rule in vars(each).values() if rule)
            raise SkerryError(
                f"The rules at {' and '.join(origins)} treat {first} and {module.name} differently, but a layer's "
                "experts share their settings. Match all of them alike."
            )
        self._as_head[weight] = given


def _transfer_rules(model: Injection | None, weights: Sequence[Weight]) -> Iterator[Rule]:
    """For the weights that no module's rule places. What follows the last layer is on that layer's device."""
    last = max(weight.layer or 0 for weight in weights)
    positions = {
        weight.name: last if weight.layer is None else weight.layer for weight in weights if weight.role != "embedding"
    }
    for first, device in sorted(model.transfers.items(), reverse=True) if model else ():
        names = frozenset(name for name, layer in positions.items() if layer >= first)
        positions = {name: layer for name, layer in positions.items() if layer < first}
        if model and names:
            yield Rule(Match(among=names), generate_device=device, prefill_device=device, origin=model.origin)


def _with_threshold(rule: Rule, model: Injection | None) -> Rule:
    if model is None or model.threshold is None or rule.prefill_device == rule.generate_device:
        return rule
    if model.threshold == 0:
        return replace(rule, prefill_device=rule.generate_device)
    return replace(rule, prefill_threshold=model.threshold)
