"""An actor on each node, and what they do together: find a split that fits, and load it."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from skerry.cluster.connection import Connection
from skerry.cluster.copies import Original, pack
from skerry.cluster.layout import Costs, Layout, joined
from skerry.cluster.line import Line, Member
from skerry.cluster.nodes import NO_NODES, blaming, live_nodes, placed_on
from skerry.cluster.splitting import Node, Split, evened, pins_of, split
from skerry.cluster.stage import HostMaker, Room, Stage
from skerry.errors import SkerryError
from skerry.models import Model
from skerry.planning.placement import plan_limits
from skerry.progress import note
from skerry.rules import Rule
from skerry.weights import Weight

_NAP_SECONDS = 0.2
_CLOSING_SECONDS = 10
_QUIET_SECONDS = 5  # of quantizing, before the user is told
_AMPLE_CONTEXT = 32768
_WORTH_UNEVEN_WORK = 1.25  # times the context, if that is short of ample


@dataclass(frozen=True)
class Job:
    original: Original
    model: Model
    host_maker: HostMaker
    rules: Sequence[Rule]
    sizes: Mapping[Weight, int]  # of the weights that will change format
    context: int | None
    prefix_bytes: int | None


class Crew:
    """For one thread at a time. Setting `closing` ends its waiting."""

    def __init__(self, address: str, job: Job) -> None:
        self.job, self.closing = job, threading.Event()
        self._parcel, self._costs = pack(job.host_maker, job.model), Costs.of(job.model.decoder, job.sizes)
        self._actors: dict[Node, tuple[Any, Any]] = {}  # the actor, and its opening of the model
        self._line: Line | None = None
        self.connection = Connection(address)

    def muster(self) -> list[Member]:
        """Every node, each with the model open."""
        members = self._hire()
        self._all(members, [self._actors[member.node][1] for member in members])
        return members

    def muster_some(self, seconds: float) -> tuple[list[Member], list[str]]:
        """The nodes that have opened the model by then, and why others could not."""
        members, ready, complaints = self._hire(), set(), []
        openings = [self._actors[member.node][1] for member in members]
        for index in self._as_ready(openings, time.monotonic() + seconds):
            try:
                with blaming(members[index].node):
                    ray.get(openings[index])
                ready.add(index)
            except SkerryError as error:
                complaints.append(str(error))
                ray.kill(self._actors.pop(members[index].node)[0])
        return [members[index] for index in sorted(ready)], complaints

    def lay_out(self, members: Sequence[Member], context: int | None) -> Layout:
        """Nodes share the work in proportion to their memory, or the bytes if the work does not fit that way."""
        if not members:
            raise SkerryError("No node is ready.")
        rooms: list[Room] = self._all(members, [member.actor.room.remote() for member in members])
        memories = {member.node: room.memory for member, room in zip(members, rooms, strict=True)}
        threads = {member.node: room.threads for member, room in zip(members, rooms, strict=True)}
        pins = pins_of(self.job.model.decoder, self.job.rules, list(memories))
        by_work = self._asked("plan", split(self._costs.work, evened(memories), pins), threads, context)
        fits, reach = not (by_work.placement.refusal or by_work.is_pooled), by_work.placement.context
        if fits and reach >= (context or min(self.job.model.decoder.context, _AMPLE_CONTEXT)):
            return by_work
        by_bytes = self._asked("plan", split(self._costs.bytes, memories, pins), threads, context)
        return by_work if fits and _WORTH_UNEVEN_WORK * reach > by_bytes.placement.context else by_bytes

    def start(self, layout: Layout, context: int | None) -> tuple[Layout, Line]:
        plan_limits(layout.placement)  # what cannot run is refused before the slow part
        self._keep_only([node for node, _ in layout.split])
        layout = self._asked("prepare", layout.split, layout.threads, context)
        limits, members = plan_limits(layout.placement, self.job.prefix_bytes), self._members(layout.split)
        started = self._all(members, [member.actor.start.remote(limits) for member in members])
        self._line = Line(members, started, lambda: self.connection.is_open)
        return layout, self._line

    def dismiss(self) -> None:
        """It waits a little for running stages to finish their errands and give their memory back."""
        line, self._line = self._line, None
        if self.connection.is_open:
            if closed := [member.actor.close.remote() for member in (line.answering() if line else ())]:
                ray.wait(closed, num_returns=len(closed), timeout=_CLOSING_SECONDS)
            self._keep_only(())

    def close(self) -> None:
        try:
            self.dismiss()
        finally:
            self.connection.close()

    def _hire(self) -> list[Member]:
        """A stage reserves no CPUs, so that a second model is not left waiting for them."""
        if not (nodes := live_nodes()):
            raise SkerryError(NO_NODES)
        self._keep_only(nodes)
        remote: Any = ray.remote  # whose types lack some of its options
        stage = remote(num_cpus=0, concurrency_groups={"pulse": 1}, enable_task_events=False)(Stage)
        for node in nodes:
            if node not in self._actors:
                actor = stage.options(scheduling_strategy=placed_on(node)).remote()
                self._actors[node] = actor, actor.open.remote(self.job.original, self._parcel, node)
        return [Member(node, self._actors[node][0]) for node in nodes]

    def _keep_only(self, nodes: Sequence[Node]) -> None:
        for node in self._actors.keys() - set(nodes):
            ray.kill(self._actors.pop(node)[0])

    def _members(self, stages: Split) -> list[Member]:
        return [Member(node, self._actors[node][0]) for node, _ in stages]

    def _asked(self, method: str, stages: Split, threads: Mapping[Node, int], context: int | None) -> Layout:
        members = self._members(stages)
        asked = [
            getattr(m.actor, method).remote(blocks, context) for m, (_, blocks) in zip(members, stages, strict=True)
        ]
        if method == "prepare" and self.job.sizes and not ray.wait(asked, timeout=_QUIET_SECONDS)[0]:
            note("Each node is quantizing its layers into its cache.")
        return Layout(stages, threads, joined([node for node, _ in stages], self._all(members, asked)))

    def _all(self, members: Sequence[Member], references: list[Any]) -> list[Any]:
        """The first error is raised as soon as it comes."""
        results = {}
        for index in self._as_ready(references):
            with blaming(members[index].node):
                results[index] = ray.get(references[index])
        return [results[index] for index in range(len(references))]

    def _as_ready(self, references: list[Any], deadline: float = float("inf")) -> Iterator[int]:
        pending = references
        while pending and time.monotonic() < deadline:
            if self.closing.is_set() or not self.connection.is_open:
                raise SkerryError("This model is closed.")
            ready, pending = ray.wait(pending, timeout=_NAP_SECONDS)
            yield from map(references.index, ready)
