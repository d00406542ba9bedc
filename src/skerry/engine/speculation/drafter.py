"""Adds drafts to a scheduled step, as far as they are expected to raise its tokens for each unit of cost."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from skerry.cache.layout import PAGE_TOKENS
from skerry.engine.requests import Generation
from skerry.engine.scheduler import Step
from skerry.engine.speculation.cost import StepCost
from skerry.engine.speculation.lookup import Lookup
from skerry.executor import STEP_DRAFTS, Limits, TakesDrafts

_LEAST_CHANCE = 0.25  # below this a row's arithmetic alone costs about what it could save


class _Offer(NamedTuple):
    chance: float
    chunk: int  # its place in the step


class Drafter:
    """A draft never leaves the page of the token before it.

    So it needs no pages of its own, never sets a quantized page's centre, and cannot pass a page's end, where
    recurrent state is copied for the prefix cache.
    """

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self.drafted = self.accepted = 0

    def extend(self, step: Step, limits: Limits) -> Step:
        offers: list[_Offer] = []
        lookups: dict[int, Lookup] = {}
        for index, (request, chunk) in enumerate(step):
            if isinstance(request, Generation) and request.speculates and len(chunk.tokens) == chunk.outputs == 1:
                lookup = lookups[index] = request.lookup = request.lookup or Lookup(request.tokens)
                lookup.catch_up()
                rest_of_page = PAGE_TOKENS - 1 - chunk.start % PAGE_TOKENS
                for chance in lookup.chances(min(request.tokens_left - 1, rest_of_page, STEP_DRAFTS), _LEAST_CHANCE):
                    offers.append(_Offer(chance, index))
        if not offers:
            return step
        for index, count in Counter(offer.chunk for offer in self._worthwhile(step, offers, limits)).items():
            request, chunk = step[index]
            tokens = [*chunk.tokens, *lookups[index].draft(count)]
            step[index] = request, replace(chunk, tokens=tokens, outputs=len(tokens), drafted=count)
        return step

    def settle(self, step: Step, executor: TakesDrafts) -> Step:
        """Once the requests have taken their tokens. Gives the step as if only the right ones had been drafted."""
        if not (drafted := sum(chunk.drafted for _, chunk in step)):
            return step
        kept = [
            max(len(request.tokens) - chunk.start - 2, 0) if chunk.drafted else 0  # its newest token is not computed
            for request, chunk in step
        ]
        executor.keep_drafts(kept)
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + sum(kept)
        return [
            (request, replace(chunk, tokens=chunk.tokens[: 1 + count]) if chunk.drafted else chunk)
            for (request, chunk), count in zip(step, kept, strict=True)
        ]

    def _worthwhile(self, step: Step, offers: list[_Offer], limits: Limits) -> list[_Offer]:
        """The likeliest first, which keeps each draft's own order. Later rows cost less, so none is given up early."""
        cost, chunks = self._cost, [chunk for _, chunk in step]
        rows, outputs = sum(len(chunk.tokens) for chunk in chunks), sum(chunk.outputs for chunk in chunks)
        room = min(limits.step_tokens - rows, limits.step_outputs - outputs, STEP_DRAFTS)
        offers = sorted(offers, key=lambda offer: -offer.chance)[: max(room, 0)]
        weights, row_costs = cost.weights(rows), [cost.row(chunk.start) for chunk in chunks]
        plain = weights + sum(
            cost.sequence(chunk.start) + len(chunk.tokens) * each for chunk, each in zip(chunks, row_costs, strict=True)
        )
        best, best_count, tokens, extra, drafting = rows / plain, 0, float(rows), 0.0, set()
        for count, offer in enumerate(offers, 1):
            tokens += offer.chance
            extra += row_costs[offer.chunk] + (0 if offer.chunk in drafting else cost.rollback)
            drafting.add(offer.chunk)
            rate = tokens / (plain + extra + cost.weights(rows + count) - weights)
            if rate > best:
                best, best_count = rate, count
        return offers[:best_count]
