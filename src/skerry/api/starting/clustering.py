"""Loading, inspecting and quantizing with `cluster`. Importing this imports Ray."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from skerry.api.model import Model
from skerry.api.sources import ClusterOptions, Opened, Source
from skerry.api.starting.node_host import NodeHost
from skerry.api.starting.reformatting import changed_sizes, format_changes
from skerry.cluster.connection import Connection
from skerry.cluster.copies import Original
from skerry.cluster.crew import Job
from skerry.cluster.executor import ClusterExecutor, planned
from skerry.engine.pipelining import PipelinedEngine
from skerry.engine.speculation.cost import StepCost
from skerry.layers.cache_format import with_cache_format
from skerry.models import Model as Stored
from skerry.planning.placement import Placement
from skerry.progress import note
from skerry.quantization.method import Method
from skerry.text import Text


class _ClusterModel(Model):
    """Its split changes when it recovers from the loss of a node."""

    def __init__(self, executor: ClusterExecutor, drafting: StepCost | None, text: Text, vocabulary: int) -> None:
        self._executor = executor
        super().__init__(PipelinedEngine(executor, drafting), text, vocabulary, self.placement, self.threads)

    @property
    def placement(self) -> Placement:
        return self._executor.layout.placement

    @property
    def threads(self) -> int:
        return self._executor.layout.all_threads


def start_on_cluster(opened: Opened, cluster: ClusterOptions, text: Text) -> Model:
    executor, decoder = ClusterExecutor(cluster.address, _job(opened, cluster)), opened.stored.decoder
    layout, drafting = executor.layout, None
    if layout.is_pooled and opened.device.memory is None:
        note("The model does not fit in the nodes' free RAM, so experts are read from the file, which is slower.")
    if opened.speculate and not any(rule.dump for rule in opened.rules):  # dumps show no guesses
        shares = layout.placement.shares
        in_memory = sum(share.pool_bytes or share.expert_bytes for share in shares) if layout.is_pooled else None
        drafting = StepCost(with_cache_format(decoder, opened.kv), in_memory)
    return _ClusterModel(executor, drafting, text, decoder.vocabulary)


def plan_on_cluster(opened: Opened, cluster: ClusterOptions) -> tuple[Placement, int]:
    """With the threads of all stages together."""
    layout = planned(cluster.address, _job(opened, cluster))
    return layout.placement, layout.all_threads


def _job(opened: Opened, cluster: ClusterOptions) -> Job:
    model, sizes = opened.stored, changed_sizes(format_changes(opened.stored, opened.scheme, opened.rules))
    rules = tuple(replace(rule, dump=rule.dump and rule.dump.absolute()) for rule in opened.rules)
    host = partial(NodeHost, replace(opened, rules=rules), cluster)
    return Job(Original.of(cluster.source, model), model, host, rules, sizes, opened.asked_context, opened.prefix_bytes)


@contextmanager
def rounding_on(address: str, source: Source, model: Stored, method: Method, threads: int | None) -> Iterator[Method]:
    from skerry.cluster.rounding import ClusterRounder

    with closing(Connection(address)):
        if method.effort == "fast":
            note("--effort fast rounds as it writes, so it does not use the cluster.")
            yield method
        else:
            rounder = ClusterRounder(Original.of(source, model), model, threads)
            rounder.check_nodes()
            yield replace(method, rounder=rounder)
