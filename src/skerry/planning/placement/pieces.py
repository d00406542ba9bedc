"""A model as the pieces that can be placed apart, and what the rules ask for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from skerry.cache.layout import KeysAndValues
from skerry.cache.state import RecurrentState
from skerry.errors import SkerryError
from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts
from skerry.ops import Feedforward, Linear
from skerry.ops.attention import LatentHeads
from skerry.planning.placement.plan import Device
from skerry.rules import Rule, deciding_rule
from skerry.rules.rule import Setting
from skerry.weights import Weight


@dataclass(frozen=True)
class Wish:
    device: Device
    rule: Rule
    weight: Weight

    def __str__(self) -> str:
        return f"{self.weight.name} on {self.device.name} ({self.rule.origin})"


@dataclass(frozen=True, eq=False)
class Branch:
    """A block's routed experts or one of its MLPs. They keep nothing between steps, and so can run anywhere."""

    feedforward: Feedforward
    experts: int  # 0 for an MLP
    active: int
    bytes: int
    wish: Wish | None
    prompt_wish: Wish | None
    threshold: int | None  # that a rule gives

    @property
    def part(self) -> str:
        return "experts" if self.experts else self.feedforward.gate.weight.role.replace("_", " ")


@dataclass(frozen=True, eq=False)
class Piece:
    """The embedding, a block or the head. All of it but its branches runs on one device."""

    position: int
    part: str
    weights: Mapping[Weight, int]  # their bytes, without the branches'
    branches: tuple[Branch, ...]
    cache_bytes_per_token: int
    state_bytes_per_sequence: int
    floats_per_token: int  # of activations at once, roughly
    wish: Wish | None
    followers: tuple[Wish, ...]  # for weights too small to be worth a hand-off

    def overruled(self, device: Device) -> list[Wish]:
        """A rule that takes in a small weight with others gives way. One that is aimed at it is refused."""
        wishes = [wish for wish in self.followers if wish.device != device]
        for wish in wishes:
            if wish.rule.match.role == wish.weight.role != "attention":
                raise SkerryError(
                    f"The rules put {wish}, but it runs with its {self.part}, on {device.name}. "
                    "Give both the same device, or take the device out of that rule."
                )
        return wishes


class Cutter:
    def __init__(self, rules: Sequence[Rule], named: Mapping[str, Device], sizes: Mapping[Weight, int]) -> None:
        self._rules, self._named, self._sizes = rules, named, sizes

    def pieces(self, decoder: Decoder, blocks: range) -> list[Piece]:
        layers: list[tuple[int, str, object]] = [(index + 1, "attention", decoder.blocks[index]) for index in blocks]
        if blocks.start == 0:
            layers.insert(0, (0, "embedding", decoder.embed))
        if blocks.stop == len(decoder.blocks):
            layers.append((blocks.stop + 1, "head", decoder.head))
        return [self._piece(*layer, decoder.state_width) for layer in layers]

    def _piece(self, position: int, part: str, layer: object, width: int) -> Piece:
        active = {routed.experts: routed.routing.active for routed in find(layer, RoutedExperts)}
        branches = [self._branch(each, active.get(each, 0)) for each in find(layer, Feedforward)]
        apart = {weight for branch in branches for weight in find(branch.feedforward, Weight)}
        weights = [weight for weight in find(layer, Weight) if weight not in apart and not weight.stays_in_file]
        roles = ("attention",) if part == "attention" else ("embedding", "head")
        main = [weight for weight in weights if weight.role in roles and len(weight.shape) > 1]
        generating, prompting = self._agreed(main, "generate_device"), self._agreed(main, "prefill_device")
        if generating and prompting and generating.device != prompting.device:
            raise SkerryError(
                f"The rules put {generating}, and for prompts {prompting}. Only experts and MLPs can change device "
                f"with the phase. Give the {part} one device."
            )
        rows = [linear.weight.shape[0] for linear in find(layer, Linear) if linear.weight in weights]
        inner = [max(b.active, 1) * (width + b.feedforward.gate.weight.shape[-2]) for b in branches]
        absorbed = [2 * each.heads.queries * each.heads.cache.head_size for each in find(layer, LatentHeads)]
        return Piece(
            position,
            part,
            {weight: self._size(weight) for weight in weights},
            tuple(branches),
            sum(cache.bytes_per_token for cache in find(layer, KeysAndValues)),
            sum(state.bytes_per_sequence for state in find(layer, RecurrentState)),
            4 * width + (0 if part == "head" else 2 * max([sum(rows), *inner, *absorbed])),
            generating or prompting,
            tuple(self._wishes([weight for weight in weights if weight not in main], "generate_device")),
        )

    def _branch(self, feedforward: Feedforward, active: int) -> Branch:
        matrices = [linear.weight for linear in (feedforward.gate, feedforward.up, feedforward.down)]
        rule = deciding_rule(self._rules, matrices[0], "prefill_threshold")
        return Branch(
            feedforward,
            matrices[0].shape[0] if active else 0,
            active,
            sum(map(self._size, find(feedforward, Weight))),
            self._agreed(matrices, "generate_device"),
            self._agreed(matrices, "prefill_device"),
            rule.prefill_threshold if rule else None,
        )

    def _size(self, weight: Weight) -> int:
        return self._sizes.get(weight) or weight.nbytes

    def _wishes(self, weights: Sequence[Weight], setting: Setting) -> list[Wish]:
        decided = ((weight, deciding_rule(self._rules, weight, setting)) for weight in weights)
        return [Wish(self._named[getattr(rule, setting)], rule, weight) for weight, rule in decided if rule]

    def _agreed(self, weights: Sequence[Weight], setting: Setting) -> Wish | None:
        wishes = self._wishes(weights, setting)
        for wish in wishes:
            if wish.device != wishes[0].device:
                raise SkerryError(
                    f"The rules put {wishes[0]} and {wish}, but these are computed together. Give them one device."
                )
        return wishes[0] if wishes else None
