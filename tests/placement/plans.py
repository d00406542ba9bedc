"""Hardware and rules for the tests. `cpu:1` and `cpu:2` are the torch backend on the CPU."""

from dataclasses import replace

from skerry.planning.placement import Device, Hardware, plan_placement
from skerry.rules import Match, Rule

HOST = Device("cpu", "cpu")
FIRST, SECOND = Device("cpu:1", "torch"), Device("cpu:2", "torch")


def hardware(*accelerators, host=HOST):
    named = {device.name: device for device in (FIRST, SECOND, host, *accelerators)}
    return Hardware(host, accelerators, named)


def rule(device=None, prompts=None, threshold=None, **match):
    """`prompts` is the prefill device, which by default is left open."""
    return Rule(Match(**match), None, device, prompts, threshold, origin=f"the rule for {match or 'the rest'}")


def shared(decoder, device=FIRST, host=HOST, threshold=10):
    """Each layer keeps different experts on the device. Steps over the threshold stream the others."""
    placement = plan_placement(decoder, hardware(device, host=host), [rule("cpu", threshold=threshold, role="expert")])
    splits = {
        layer: replace(split, kept=tuple(range(index % 2, layer.gate.weight.shape[0], 2 + index % 3)))
        for index, (layer, split) in enumerate(placement.splits.items())
    }
    assert splits and all(split.staged for split in splits.values())
    return replace(placement, splits=splits)
