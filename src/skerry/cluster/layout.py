"""What each block costs, and the nodes' plans as one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from skerry.cluster.splitting import Node, Split
from skerry.engine.speculation.cost import StepCost
from skerry.layers.decoder import Decoder, find
from skerry.planning.placement import Device, Placement
from skerry.weights import Weight

_ROWS, _DEPTH = 8, 512  # of the step whose time the stages share evenly


@dataclass(frozen=True)
class Costs:
    """By block. The first has the embedding's too, and the last the head's."""

    work: list[float]
    bytes: list[float]

    @classmethod
    def of(cls, decoder: Decoder, sizes: Mapping[Weight, int]) -> "Costs":
        def step(blocks: slice) -> float:
            cost = StepCost(replace(decoder, blocks=decoder.blocks[blocks]))
            return cost.weights(_ROWS) + _ROWS * (cost.sequence(_DEPTH) + cost.row(_DEPTH))

        def held(block: int) -> float:
            own = find(decoder.layers_of(range(block, block + 1)), Weight)
            return sum(sizes.get(weight) or weight.nbytes for weight in own if not weight.stays_in_file)

        blocks, head = range(len(decoder.blocks)), step(slice(0))
        work = [step(slice(block, block + 1)) - head * (block != blocks[-1]) for block in blocks]
        return cls(work, [held(block) for block in blocks])


@dataclass(frozen=True)
class Layout:
    split: Split
    threads: Mapping[Node, int]
    placement: Placement

    @property
    def all_threads(self) -> int:
        return sum(self.threads[node] for node, _ in self.split)

    @property
    def is_pooled(self) -> bool:
        return any(share.pool_bytes for share in self.placement.shares)

    @property
    def held_bytes(self) -> int:
        return sum(share.weight_bytes for share in self.placement.shares)


def joined(nodes: Sequence[Node], placements: Sequence[Placement]) -> Placement:
    """As if each node's devices were one machine's, with names such as `big/cuda:0`."""
    plans = list(zip(nodes, placements, strict=True))

    def of(node: Node, device: Device) -> Device:
        return replace(device, name=f"{node.name}/{device.name}")

    return Placement(
        tuple(replace(stage, device=of(node, stage.device)) for node, plan in plans for stage in plan.stages),
        {},
        tuple(replace(share, device=of(node, share.device)) for node, plan in plans for share in plan.shares),
        tuple(
            replace(each, device=f"{node.name}/{each.device}", prompt_device=f"{node.name}/{each.prompt_device}")
            for node, plan in plans
            for each in plan.choices
        ),
        min(plan.step_tokens for plan in placements),
        min(plan.context for plan in placements),
        next((f"The share of {node} does not fit. {plan.refusal}" for node, plan in plans if plan.refusal), None),
        placements[-1].step_outputs,
    )
