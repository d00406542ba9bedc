"""The planner's decisions: each block's device, which experts stay beside it, and whether prompts stream the rest."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from skerry.cache.layout import PAGE_TOKENS, pages_for
from skerry.layers.decoder import Decoder
from skerry.planning.placement.capacity import STEP_TOKENS, pooled, shortage, tokens_that_fit
from skerry.planning.placement.draft import Draft, on_device
from skerry.planning.placement.explanation import explain
from skerry.planning.placement.pieces import Branch, Cutter, Piece
from skerry.planning.placement.plan import Device, Hardware, Placement, Split, Stage
from skerry.planning.placement.usage import Usage
from skerry.rules import Rule
from skerry.weights import Weight

STREAMING_THRESHOLD = 256  # tokens in a step; for fewer, copying the experts takes longer than the CPU does
_STREAMING_STEPS = (4096, 2048, 1024, STEP_TOKENS)  # each step copies the experts once, so the longer the better
_STREAMING_COST = 1 / 8  # the share of the experts that its buffers may push off the devices, slowing decoding
# With no context asked for, the cache gets the first before any weight leaves a device, and the second before
# experts take what is left.
_LEAST_CONTEXT, _USUAL_CONTEXT = 8192, 32768
_USUAL_STATES = 16


def plan_placement(
    decoder: Decoder,
    hardware: Hardware,
    rules: Sequence[Rule] = (),
    *,
    context: int | None = None,
    usage: Usage | None = None,
    blocks: range | None = None,
    sizes: Mapping[Weight, int] = MappingProxyType({}),
) -> Placement:
    """For `blocks`, with the embedding and the head where they start or end the model.

    `sizes` gives the bytes of weights that will change format. Rules that cannot be followed raise SkerryError. A plan
    that does not fit is returned with its `refusal`, which `plan_limits` raises.
    """
    blocks = range(len(decoder.blocks)) if blocks is None else blocks
    pieces = Cutter(rules, hardware.named, sizes).pieces(decoder, blocks)
    return _Planner(hardware, context, decoder.context, usage or Usage()).plan(pieces)


class _Planner:
    def __init__(self, hardware: Hardware, asked: int | None, longest: int, usage: Usage) -> None:
        self._host, self._accelerators = hardware.host, hardware.accelerators
        self._footprint = hardware.footprint
        self._asked, self._longest, self._usage = asked, longest, usage
        self._least, self._usual = (
            PAGE_TOKENS * pages_for(asked or min(longest, tokens)) for tokens in (_LEAST_CONTEXT, _USUAL_CONTEXT)
        )

    def plan(self, pieces: list[Piece]) -> Placement:
        homes = next(homes for homes, fits in self._candidate_homes(pieces) if fits)
        plain = self._draft(homes, STEP_TOKENS, staged=False)
        fallback = self._finished(plain)
        if not any(self._streamed_to(homes[piece], b, plain.splits[b].device, True) for piece, b in _split(plain)):
            return fallback
        asked = any(split.prompt_device for split in plain.splits.values())
        affordable = _on_host(fallback) + _STREAMING_COST * sum(share.expert_bytes for share in fallback.shares)
        for tokens in _STREAMING_STEPS:
            streaming = self._finished(self._draft(homes, tokens, staged=True))
            roomy = streaming.context >= min(fallback.context, self._least)
            cheap = asked or _on_host(streaming) <= affordable
            if roomy and cheap and not (streaming.refusal or streaming.pool_bytes):
                return streaming
        return fallback

    def _candidate_homes(self, pieces: list[Piece]) -> Iterator[tuple[dict[Piece, Device], bool]]:
        """The best first: one device for all, then several, then ever more of the first blocks on the host."""
        on_host = {piece: piece.wish.device if piece.wish else self._host for piece in pieces}
        free = [piece for piece in pieces if not piece.wish] if self._accelerators else []
        for device in self._accelerators:
            homes = on_host | dict.fromkeys(free, device)
            yield homes, self._whole(homes).spare(device, self._least) >= 0
        embedding = [piece for piece in free if piece.part == "embedding"]  # a token reads one row of it
        rest = [piece for piece in free if piece not in embedding]
        for first in range(len(rest)):
            devices = list(self._accelerators)
            while devices:  # a card that is nearly full must not keep blocks off the others
                homes = on_host | _spread(rest[first:], devices)
                bare = self._bare(homes)
                used = {homes[piece] for piece in rest[first:]}
                yield homes, all(bare.spare(device, self._least) >= 0 for device in used)
                devices.remove(min(devices, key=lambda device: device.memory or 0))
        yield on_host, True

    def _whole(self, homes: dict[Piece, Device]) -> Draft:
        """With all the experts that the planner may choose for at their blocks' homes."""
        draft = self._bare(homes)
        for piece, branch in _split(draft):
            if self._is_free(branch, homes[piece]):
                del draft.splits[branch]
        return draft

    def _bare(self, homes: dict[Piece, Device], tokens: int = STEP_TOKENS, staged: bool = False) -> Draft:
        """With none of them there."""
        draft = Draft(self._host, homes, step_tokens=tokens, footprint=self._footprint)
        for piece, branch in draft.branches():
            home, wish = homes[piece], branch.wish or branch.prompt_wish
            by_default = self._host if branch.experts else home
            device = wish.device if wish and not self._is_free(branch, home) else by_default
            prompt_device = self._streamed_to(home, branch, device, staged)
            if device != home or prompt_device:
                threshold = STREAMING_THRESHOLD if branch.threshold is None else branch.threshold
                draft.splits[branch] = Split((), device, prompt_device, min(threshold, tokens - 1), staged)
        return draft

    def _is_free(self, branch: Branch, home: Device) -> bool:
        unruled = not branch.wish and (not branch.prompt_wish or branch.prompt_wish.device == home)
        return bool(branch.experts) and unruled and home in self._accelerators

    def _streamed_to(self, home: Device, branch: Branch, device: Device, staged: bool) -> Device | None:
        """Unless a rule asks for it, streaming is only worth while from a copy in RAM."""
        if branch.prompt_wish:
            return None if branch.prompt_wish.device == device else branch.prompt_wish.device
        return home if staged and device.is_host and home in self._accelerators else None

    def _draft(self, homes: dict[Piece, Device], tokens: int, staged: bool) -> Draft:
        draft, whole = self._bare(homes, tokens, staged), self._whole(homes)
        for device in self._accelerators:
            free = [(p, b) for p, b in _split(draft) if homes[p] == device and self._is_free(b, device)]
            if whole.spare(device, self._least) >= 0 and not staged:
                room = float("inf")
            else:
                least = draft.spare(device, self._least)
                room = max(draft.spare(device, self._usual, _USUAL_STATES), least / 2)
            for branch, kept in self._most_used(free, room, device).items():
                draft.splits[branch] = replace(draft.splits[branch], kept=tuple(sorted(kept)))
                if len(kept) == branch.experts:
                    del draft.splits[branch]
        return draft

    def _most_used(self, free: list[tuple[Piece, Branch]], room: float, device: Device) -> dict[Branch, list[int]]:
        """A byte on the device saves the host as much as it is read. Ties are shared evenly among the layers."""
        ranked = sorted(
            (-share * branch.active, expert, place)
            for place, (piece, branch) in enumerate(free)
            for expert, share in enumerate(self._usage.shares(piece.position - 1, branch.experts).tolist())
        )
        kept: dict[Branch, list[int]] = {branch: [] for _, branch in free}
        for _, expert, place in ranked:
            branch = free[place][1]
            room -= on_device(branch.bytes / branch.experts, device)
            if room < 0:
                break
            kept[branch].append(expert)
        return kept

    def _finished(self, draft: Draft) -> Placement:
        host, *others = map(draft.share, draft.devices())
        if self._host.backend == "cpu":
            host = pooled(host, _least_pool(draft), self._asked, self._longest)
        shares = (*others, host)
        runs = [(home, list(run)) for home, run in itertools.groupby(draft.homes, draft.homes.__getitem__)]
        refusals = (shortage(share, self._asked, self._longest) for share in shares)
        return Placement(
            tuple(Stage(home, range(run[0].position, run[-1].position + 1)) for home, run in runs),
            {branch.feedforward: split for branch, split in draft.splits.items()},
            shares,
            explain(draft, self._accelerators, self._usage, host.pool_bytes),
            draft.step_tokens,
            self._asked or min(tokens_that_fit(share, self._longest) for share in shares),
            next(filter(None, refusals), None),
            self._footprint.step_outputs,
        )


def _spread(pieces: list[Piece], devices: list[Device]) -> dict[Piece, Device]:
    """Runs of pieces, in proportion to the devices' memory."""
    sizes = [sum(piece.weights.values()) + sum(branch.bytes for branch in piece.branches) for piece in pieces]
    known = [device.memory or 0 for device in devices]
    places = in_proportion(sizes, known if all(known) else [1] * len(known))
    return {piece: devices[place] for piece, place in zip(pieces, places, strict=True)}


def in_proportion(sizes: Sequence[float], shares: Sequence[int]) -> list[int]:
    """Cuts a row of things into a run for each share. Gives for each thing the share in which its middle lies."""
    ends, middles = np.cumsum(shares, dtype=float), np.cumsum(sizes, dtype=float) - np.divide(sizes, 2)
    return list(map(int, np.searchsorted(ends / ends[-1], middles / (sum(sizes) or 1))))


def _on_host(placement: Placement) -> int:
    return placement.shares[-1].expert_bytes


def _split(draft: Draft) -> list[tuple[Piece, Branch]]:
    return [(piece, branch) for piece, branch in draft.branches() if branch in draft.splits]


def _least_pool(draft: Draft) -> int:
    """One token's experts in every stage that has a pool of its own."""
    sizes = [branch.bytes * branch.active // branch.experts for _, branch in draft.branches() if branch.experts]
    return (
        max(2 * max(sizes, default=0), draft.footprint.least_pool_bytes) if draft.share(draft.host).expert_bytes else 0
    )
