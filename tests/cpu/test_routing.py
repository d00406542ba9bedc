from dataclasses import replace

import numpy as np
import pytest

from skerry.ops import ExpertGroups, Routing
from tests.cpu.harness import Recorded, assert_close


def expected(routing, logits, bias):
    scores = 1 / (1 + np.exp(-logits)) if routing.scores == "sigmoid" else np.exp(logits) / np.exp(logits).sum()
    ranks = scores + bias
    if groups := routing.groups:
        members = ranks.reshape(groups.count, -1)
        members[np.argsort(-np.sort(members)[:, -groups.best :].sum(1))[groups.kept :]] = -np.inf
    chosen = np.argsort(-ranks)[: routing.active]
    return chosen, scores[chosen] / (scores[chosen].sum() if routing.normalize else 1) * routing.scale


@pytest.mark.parametrize(
    ("routing", "biased"),
    [
        (Routing(60, 4, normalize=False), False),
        (Routing(60, 4, normalize=False, scale=16, groups=ExpertGroups(6, 2, 1)), False),
        (Routing(60, 5, "sigmoid"), True),
        (Routing(60, 5, "sigmoid", scale=2.5, groups=ExpertGroups(4, 2, 2)), True),
        (Routing(6, 1, "sigmoid", groups=ExpertGroups(1, 1, 2)), True),
    ],
)
def test_the_bias_and_groups_choose_experts_and_only_the_scores_weigh_them(isa, routing, biased, store, rng):
    logits, bias = rng.standard_normal((40, routing.experts)), rng.normal(0, 0.3, routing.experts) * biased
    routing = replace(routing, bias=store.floats(bias) if biased else None)
    experts, weights = map(np.array, zip(*(expected(routing, row, bias) for row in logits), strict=True))
    assert np.array_equal(Recorded(isa, lambda ops, x: ops.route(x, routing).experts, [len(bias)])(logits), experts)
    assert_close(Recorded(isa, lambda ops, x: ops.route(x, routing).weights, [len(bias)])(logits), weights)
