"""Choosing each token's experts."""

from skerry.backends.cpu.kernels.pointwise import sigmoid
from skerry.backends.cpu.vector import Kernel, Record, Value, Variable, address, exp, f32, i32, maximum, strided, where
from skerry.ops import ExpertGroups, Routing

_TAKEN = -(2**31)


class Route(Record):
    logits = strided(f32)
    bias = address(f32)
    experts = strided(i32)
    weights = strided(f32)


def route(k: Kernel, routing: Routing, biased: bool) -> None:
    """One item is one token."""
    stage, token, experts = Route(k.pointer()), k.integer(), routing.experts
    logits = stage.logits[token].load(experts)
    chosen = stage.experts[token]
    weights = stage.weights[token]
    scores = k.scratch(f32, experts)
    if routing.scores == "sigmoid":
        scores.store(sigmoid(logits))
    else:
        powers = exp(logits - logits.max())
        scores.store(powers / powers.sum())
    # Scores can round to the same float where logits differ, so logits rank wherever that means the same.
    ranks = (
        scores.load(experts) + stage.bias.load(experts)
        if biased
        else scores.load(experts)
        if routing.groups
        else logits
    )
    candidates = Variable(_ordered(ranks))
    if routing.groups:
        candidates.value = where(_in_best_groups(k, ranks, routing.groups), candidates.value, _TAKEN)
    with k.loop(routing.active) as place:
        expert = _take_best(k, candidates)
        chosen[place], weights[place] = expert, scores[expert]
    shares = weights.load(routing.active)
    weights.store((shares / (shares.sum() + 1e-20) if routing.normalize else shares) * routing.scale)


def _ordered(ranks: Value) -> Value:
    """Integers in the floats' order, so that even NaN gives distinct experts that exist."""
    bits = ranks.view(i32)
    return maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN + 1)


def _take_best(k: Kernel, candidates: Variable) -> Value:
    ranks = candidates.value
    numbers = k.constant(ranks.type, range(ranks.lanes))
    best = where(ranks.equals(ranks.max()), numbers, ranks.lanes).min()
    candidates.value = where(numbers.equals(best), _TAKEN, ranks)
    return best


def _in_best_groups(k: Kernel, ranks: Value, groups: ExpertGroups) -> Value:
    size, stored, totals = ranks.lanes // groups.count, k.scratch(f32, ranks.lanes), k.scratch(f32, groups.count)
    stored.store(ranks)
    with k.loop(groups.count) as group:
        members = stored + group * size
        candidates = Variable(_ordered(members.load(size)))
        best = [members[_take_best(k, candidates)] for _ in range(groups.best)]
        totals[group] = sum(best[1:], best[0])
    remaining = Variable(_ordered(totals.load(groups.count)))
    with k.loop(groups.kept):
        _take_best(k, remaining)
    return remaining.value.take([expert // size for expert in range(ranks.lanes)]).equals(_TAKEN)
