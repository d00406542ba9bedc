"""Which run of blocks each node takes. A pure function of the rules, the blocks' costs and the nodes' memory."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from skerry.errors import SkerryError, did_you_mean
from skerry.layers.decoder import Decoder, find
from skerry.planning.placement.planner import in_proportion
from skerry.rules import Rule, deciding_rule
from skerry.weights import Weight

_ALIKE = 0.8  # nodes with this much of the largest one's memory count as its equals

Split = list[tuple["Node", range]]


@dataclass(frozen=True)
class Node:
    id: str
    name: str  # no other has it
    host: str
    address: str
    cpus: int
    memory: int | None  # what Ray lets it use
    on_machine: int = 1  # how many nodes share its machine

    def __str__(self) -> str:
        return f"node {self.name} ({self.address})"


@dataclass(frozen=True)
class Pin:
    node: Node
    origin: str  # of the rule


def evened(memories: Mapping[Node, int]) -> dict[Node, int]:
    """Free memory wavers, and like machines should get like stages on every run."""
    most = max(memories.values())
    return {node: most if memory >= _ALIKE * most else memory for node, memory in memories.items()}


def pins_of(decoder: Decoder, rules: Sequence[Rule], nodes: Sequence[Node]) -> dict[int, Pin]:
    """By block. The embedding runs with the first and the head with the last, so a rule for them alone pins that."""
    pins: dict[int, Pin] = {}
    if not (rules := [rule for rule in rules if rule.node is not None]):
        return pins

    def pin(block: int, weight: Weight, rule: Rule) -> None:
        node = _named(rule, nodes)
        if (earlier := pins.setdefault(block, Pin(node, rule.origin))).node != node:
            raise SkerryError(
                f"The rules put layer {block} on {earlier.node} ({earlier.origin}) and {weight.name} on {node} "
                f"({rule.origin}), but these run together. Give whole layers a node, as in `layers: 0-11`."
            )

    for block, layer in enumerate(decoder.blocks):
        for weight in find(layer, Weight):
            if rule := deciding_rule(rules, weight, "node"):
                pin(block, weight, rule)
    table, head = decoder.embed.table, decoder.head.projection.weight
    for weight in dict.fromkeys((table, head)):
        rule = deciding_rule(rules, weight, "node")
        if rule and not any(map(rule.match.holds_for, find(decoder.blocks, Weight))):
            is_for_first = rule.match.role or (0 in pins and pins[0].node == _named(rule, nodes))  # where they are tied
            pin(0 if weight is table and (table is not head or is_for_first) else len(decoder.blocks) - 1, weight, rule)
    return pins


def _named(rule: Rule, nodes: Sequence[Node]) -> Node:
    wanted, names = str(rule.node).casefold(), [node.name for node in nodes]
    found = [node for node in nodes if wanted == node.name.casefold()] or [
        node for node in nodes if wanted in (node.host.casefold(), node.address)
    ]
    if len(found) != 1:
        problem = "several nodes go by that" if found else "no such node is ready"
        raise SkerryError(
            f"The rule at {rule.origin} names the node {rule.node}, and {problem}.{did_you_mean(wanted, names)} "
            f"The nodes are {', '.join(names)}; `ray start --node-name` names one."
        )
    return found[0]


def split(costs: Sequence[float], shares: Mapping[Node, int], pins: Mapping[int, Pin]) -> Split:
    """In the order of the blocks. The last of `shares` ends the model if it can, and a node may get nothing.

    A node that rules name takes their blocks. The others share what is left, and where there are none, its neighbours.
    """
    named = _named_runs(pins)
    edges = [0, *(edge for _, blocks in named for edge in (blocks.start, blocks.stop)), len(costs)]
    gaps = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    takers: list[list[Node]] = [[] for _ in gaps]

    def load(index: int) -> tuple[bool, float]:
        cost, share = sum(costs[block] for block in gaps[index]), sum(shares[node] for node in takers[index])
        return bool(cost and not share), cost / share if share else index

    for node in reversed([node for node in shares if node not in dict(named)]):
        takers[max(range(len(gaps)), key=load)].insert(0, node)
    owners = {block: node for node, blocks in named for block in blocks}
    for index, gap in enumerate(gaps):
        neighbours = named[max(index - 1, 0) : index + 1]
        span = gap if takers[index] else range(edges[max(2 * index - 1, 0)], edges[min(2 * index + 2, len(edges) - 1)])
        nodes = takers[index] or [node for node, _ in neighbours]
        places = in_proportion(costs[span.start : span.stop], [max(shares[node], 1) for node in nodes])
        owners = {block: nodes[place] for block, place in zip(span, places, strict=True)} | owners
    runs = [(node, list(run)) for node, run in itertools.groupby(range(len(costs)), owners.__getitem__)]
    return [(node, range(run[0], run[-1] + 1)) for node, run in runs]


def _named_runs(pins: Mapping[int, Pin]) -> Split:
    runs: dict[Node, range] = {}
    for node, group in itertools.groupby(sorted(pins), lambda block: pins[block].node):
        blocks = list(group)
        if node in runs:
            raise SkerryError(
                f"The rules give {node} layers {runs[node][-1]} and {blocks[0]} ({pins[blocks[0]].origin}), and "
                "another node a layer between them. Give each node one unbroken run of layers."
            )
        runs[node] = range(blocks[0], blocks[-1] + 1)
    return list(runs.items())
