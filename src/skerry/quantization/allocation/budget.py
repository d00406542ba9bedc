"""The mix of formats with the least loss that fits in a size."""

from collections.abc import Mapping, Sequence

import numpy as np

from skerry.errors import SkerryError
from skerry.formats import Format, GroupedScheme
from skerry.planning.formats import format_rules
from skerry.quantization.exports import Output, Plan, Recipe
from skerry.rules import Rule
from skerry.weights import Weight

_HEADER_SLACK = 1 << 12  # headers change a little with the mix


class Budget:
    """Refuses a size that no mix can reach as soon as it is made. The user's rules are not up for choice."""

    def __init__(self, output: Output, rules: Sequence[Rule], recipe: Recipe, size: int) -> None:
        self._output, self._recipe, self._size, self._given = output, recipe, size, output.plan(rules)
        ruled = {weight for weight, rule in format_rules(output.model, None, rules).items() if rule}
        self.candidates: dict[Weight, Sequence[Format | GroupedScheme]] = {}
        self._groups: list[Sequence[Weight]] = []
        for fused in dict.fromkeys(tuple(output.together(weight)) for weight in self._given):
            first, *others = map(output.candidates, fused)
            if ruled.isdisjoint(fused) and (common := [f for f in first if all(f in other for other in others)]):
                self.candidates |= dict.fromkeys(fused, common)
                self._groups.append(fused)
        self._smallest = {**self._given, **{weight: formats[0] for weight, formats in self.candidates.items()}}
        self._least = output.size(self._smallest, recipe)
        largest = {weight: formats[-1] for weight, formats in self.candidates.items()}
        self.most = min(size, output.size({**self._given, **largest}, recipe))
        if self._least > size:
            least = self._least / 2**20, 8 * self._least / sum(weight.size for weight in self._given)
            mebibytes, bits = (np.ceil(100 * figure) / 100 for figure in least)
            raise SkerryError(
                f"This model cannot be made as small as {size / 2**20:,.2f} MiB{' under these rules' * bool(ruled)}. "
                f"The least is {mebibytes:.2f} MiB, or {bits:.2f} bits a weight."
            )

    def solve(self, losses: Mapping[Weight, np.ndarray]) -> Plan:
        groups = self._groups
        costs = [sum(losses[weight] for weight in group) + np.zeros(1) for group in groups]
        sizes = [
            np.array([sum(self._output.weight_size(w, format) for w in group) for format in self.candidates[group[0]]])
            for group in groups
        ]
        spare = self._size - self._least
        while spare >= 0:
            choices = zip(groups, best_choices(sizes, costs, spare), strict=True)
            plan = {**self._given, **{w: self.candidates[w][choice] for group, choice in choices for w in group}}
            if (excess := self._output.size(plan, self._recipe) - self._size) <= 0:
                return plan
            spare -= excess + _HEADER_SLACK
        return self._smallest


def best_choices(sizes: Sequence[np.ndarray], losses: Sequence[np.ndarray], spare: int) -> list[int]:
    """An option of each item, whose first is its smallest, for no more than `spare` bytes beyond the first ones.

    It keeps taking the change that saves the most loss for each byte, among those that still fit. That is optimal
    until the first one does not, and the smaller changes that follow use up what is left.
    """
    shape = len(sizes), max(map(len, sizes), default=1)
    size, loss, items = np.zeros(shape), np.full(shape, np.inf), np.arange(len(sizes))
    for item, (own_sizes, own_losses) in enumerate(zip(sizes, losses, strict=True)):
        size[item, : len(own_sizes)], loss[item, : len(own_losses)] = own_sizes, own_losses
    chosen = np.zeros(len(sizes), int)
    while True:
        growth, saving = size - size[items, chosen, None], loss[items, chosen, None] - loss
        worth = np.where((saving > 0) & (growth <= spare), saving / np.maximum(growth, 0.5), 0)
        if not worth.any():
            return list(map(int, chosen))
        item, option = divmod(int(worth.argmax()), shape[1])
        chosen[item], spare = option, spare - int(growth[item, option])
