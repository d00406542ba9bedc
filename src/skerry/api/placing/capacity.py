"""What fits where: the planner, given this machine's memory as it is now."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from skerry.api.placing.devices import Devices
from skerry.api.placing.footprint import host_footprint
from skerry.api.placing.usage import known_usage
from skerry.checkpoints import Checkpoint
from skerry.errors import SkerryError
from skerry.layers.decoder import Decoder
from skerry.planning.placement import Placement, plan_placement
from skerry.rules import Rule
from skerry.weights import Weight


def check_context(decoder: Decoder, context: int | None) -> None:
    if context and context > decoder.context:
        raise SkerryError(
            f"A context of {context} tokens is more than the {decoder.context} that this model allows. "
            "Give a smaller --context, or none."
        )


def place(
    decoder: Decoder,
    checkpoint: Checkpoint,
    devices: Devices,
    rules: Sequence[Rule],
    context: int | None,
    sizes: Mapping[Weight, int] = MappingProxyType({}),
    blocks: range | None = None,
) -> Placement:
    """`sizes` gives the bytes of weights that will change format."""
    usage = known_usage(decoder, checkpoint)
    hardware = devices.suiting(decoder).hardware(rules)
    hardware = replace(hardware, footprint=host_footprint(decoder, devices.threads, hardware.host.memory))
    return plan_placement(decoder, hardware, rules, context=context, usage=usage, blocks=blocks, sizes=sizes)
