"""The plan as lines for people: what is where, and the rule or reason behind it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from skerry.planning.placement.draft import Draft, away_bytes
from skerry.planning.placement.pieces import Branch, Piece
from skerry.planning.placement.plan import Choice, Device
from skerry.planning.placement.usage import Usage
from skerry.progress import size_text
from skerry.rules.layer_ranges import Layers


def explain(draft: Draft, accelerators: Sequence[Device], usage: Usage, pool_bytes: int | None) -> tuple[Choice, ...]:
    """Layers that were placed alike share a line. A weight that two parts share on one device counts for the first."""
    lines: defaultdict[Choice, list[tuple[Piece, int]]] = defaultdict(list)
    counted: defaultdict[Device, set[object]] = defaultdict(set)
    for piece, home in draft.homes.items():
        size = sum(size for weight, size in piece.weights.items() if weight not in counted[home])
        counted[home] |= piece.weights.keys()
        choices = [Choice(piece.part, "", home.name, home.name, size, _why(piece, home, accelerators))]
        for branch in piece.branches:
            for choice in _branch_choices(draft, branch, home, accelerators, usage):
                if pool_bytes and branch.experts and choice.device == draft.host.name:
                    pool = f"; read from the file into a pool of {size_text(pool_bytes)}"
                    choice = replace(choice, reason=choice.reason + pool)
                choices.append(choice)
        for choice in choices:
            lines[replace(choice, bytes=0)].append((piece, choice.bytes))
    return tuple(
        replace(
            line, layers=_runs([p.position - 1 for p, _ in at if p.part == "attention"]), bytes=sum(b for _, b in at)
        )
        for line, at in lines.items()
    )


def _why(piece: Piece, home: Device, accelerators: Sequence[Device]) -> str:
    if piece.wish:
        reason = piece.wish.rule.origin
    elif not accelerators:
        reason = "the only device"
    elif not home.is_host:
        reason = "always active"
    else:
        reason = "a token reads only one row" if piece.part == "embedding" else "no room on the accelerator"
    overruled = dict.fromkeys(wish.rule.origin for wish in piece.overruled(home))
    return reason + (f"; norms and routers stay with it, despite {', '.join(overruled)}" if overruled else "")


def _branch_choices(
    draft: Draft, branch: Branch, home: Device, accelerators: Sequence[Device], usage: Usage
) -> Iterator[Choice]:
    split, wish = draft.splits.get(branch), branch.wish or branch.prompt_wish
    chosen = bool(branch.experts) and not branch.wish and home in accelerators
    if split is None:
        reason = wish.rule.origin if wish else "they fit" if chosen else "with its block"
        yield Choice(branch.part, "", home.name, home.name, branch.bytes, reason)
        return
    away = away_bytes(branch, split)
    if split.kept:
        reason = f"the most used in {usage.source}" if usage.counts else "as many as fit, evenly, as usage is unknown"
        yield Choice(branch.part, "", home.name, home.name, branch.bytes - away, reason)
    if chosen and split.device.is_host and (not wish or wish.device == home):
        reason = f"no room on {home.name}"
    else:
        reason = wish.rule.origin if wish else "no rule moves them"
    if split.prompt_device:
        rule = f" ({branch.prompt_wish.rule.origin})" if branch.prompt_wish else ""
        how = "" if split.prompt_device.is_host else ", streamed from RAM" if split.staged else ", read from the file"
        reason += f"; on {split.prompt_device.name} in steps of over {split.threshold} tokens{how}{rule}"
    elif not branch.prompt_wish and split.device.is_host and home in accelerators:
        reason += "; too little memory to stream them for prompts"
    yield Choice(branch.part, "", split.device.name, (split.prompt_device or split.device).name, away, reason)


def _runs(layers: list[int]) -> str:
    return str(Layers.of(layers)).replace(" ", "")
