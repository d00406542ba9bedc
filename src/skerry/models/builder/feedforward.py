"""MLPs, routed experts and shared experts."""

from typing import Literal

from skerry.errors import check_literal
from skerry.layers.feedforward import Mlp, RoutedExperts, SharedExperts
from skerry.models import hyperparameters as hp
from skerry.models import names
from skerry.models.builder.base import BaseBuilder
from skerry.models.names import FeedforwardNames, Name
from skerry.ops import ExpertGroups, Feedforward, Routing

_MOST_EXPERTS_IN_ALL = 1 << 18  # each costs a few Python objects, however small its weights are


class FeedforwardBuilder(BaseBuilder):
    def mlp(self, layer: int, biased: bool | None = False, width: int | None = None) -> Mlp:
        return Mlp(self.feedforward(names.MLP, layer, (), width, biased))

    def routing(
        self,
        layer: int,
        scores: Literal["softmax", "sigmoid"] = "softmax",
        normalize: bool = True,
        scale: float = 1.0,
        bias: Name | None = None,
        group_rank: Literal[1, 2] | None = None,
    ) -> Routing:
        """With a `group_rank`, which is `ExpertGroups.best`, the checkpoint's groups of experts apply."""
        check_literal("The routing's `scores`", scores, ("softmax", "sigmoid"))
        check_literal("The routing's `group_rank`", group_rank, (None, 1, 2))
        experts, active = self.settings.get(hp.EXPERTS), self.settings.get(hp.ACTIVE_EXPERTS)
        if experts * self.layers > _MOST_EXPERTS_IN_ALL:
            size = f"a model of {self.layers} layers with {experts} experts each"
            self.settings.unsupported(size, f"up to {_MOST_EXPERTS_IN_ALL} experts in all")
        groups = self._groups(experts, group_rank) if group_rank else None
        eligible = experts // groups.count * groups.kept if groups else experts
        if active > eligible:
            key = self.settings.key(hp.ACTIVE_EXPERTS)
            self.settings.damaged(f"{key} is {active}, but there are only {eligible} experts to choose from")
        self.settings.require(hp.SCORES, scores)
        gating = hp.SIGMOID_GATING if scores == "sigmoid" else hp.SOFTMAX_GATING
        if self.settings.get(hp.GATING, gating) != gating:
            self.settings.unsupported(f"{self.settings.key(hp.GATING)} = {self.settings.peek(hp.GATING)}", str(gating))
        offsets = self.tensors.weight(bias, layer, (experts,), "") if bias else None
        return Routing(experts, active, scores, normalize, scale, offsets, groups)

    def routed_experts(
        self,
        layer: int,
        router: Name = names.ROUTER,
        experts: FeedforwardNames = names.EXPERTS,
        routing: Routing | None = None,
        width: int | None = None,
    ) -> RoutedExperts:
        routing = routing or self.routing(layer)
        logits = self.linear(router, layer, (routing.experts, self.width))
        return RoutedExperts(logits, routing, self.feedforward(experts, layer, (routing.experts,), width))

    def with_shared_experts(
        self,
        layer: int,
        routed: RoutedExperts,
        width: int,
        shared: FeedforwardNames = names.SHARED_EXPERTS,
        gate: Name | None = None,
    ) -> SharedExperts | RoutedExperts:
        """With a `width` of 0 there are none."""
        if not width:
            return routed
        projections = self.feedforward(shared, layer, (), width)
        return SharedExperts(routed, projections, self.linear(gate, layer, (1, self.width)) if gate else None)

    def feedforward(
        self,
        parts: FeedforwardNames,
        layer: int,
        stack: tuple[int, ...],
        width: int | None = None,
        biased: bool | None = False,
    ) -> Feedforward:
        """`stack` is (experts,) or empty. The inner `width` defaults to intermediate_size."""
        if (activation := self.settings.peek(hp.ACTIVATION)) not in (None, "silu", "swish", "swiglu"):
            self.settings.unsupported(f"the activation {activation}", "silu")
        if width and (usual := self.settings.peek(hp.FEEDFORWARD_WIDTH)):
            self.settings.record(hp.FEEDFORWARD_WIDTH, usual)
        inner = width or self.settings.get(hp.FEEDFORWARD_WIDTH)
        return Feedforward(
            self.linear(parts.gate, layer, (*stack, inner, self.width), biased),
            self.linear(parts.up, layer, (*stack, inner, self.width), biased),
            self.linear(parts.down, layer, (*stack, self.width, inner), biased),
        )

    def _groups(self, experts: int, best: Literal[1, 2]) -> ExpertGroups | None:
        count = self.settings.get(hp.EXPERT_GROUPS, 1)
        kept = self.settings.get(hp.KEPT_GROUPS, count)
        self.check_multiple(hp.EXPERTS, hp.EXPERT_GROUPS)
        if kept > count:
            self.settings.damaged(f"{self.settings.key(hp.KEPT_GROUPS)} is {kept}, but there are only {count} groups")
        if kept == count:
            return None
        if experts // count < best:
            self.settings.damaged(f"{self.settings.key(hp.EXPERT_GROUPS)} leaves fewer than {best} experts in a group")
        return ExpertGroups(count, kept, best)
