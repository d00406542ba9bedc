"""What /metrics tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from skerry.api.model import Model

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics(Collector):
    def __init__(self, model: Model) -> None:
        self._model = model
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.responses = Counter("skerry_responses", "Responses begun.", ("path", "status"), registry=registry)
        self.endings = Counter("skerry_generations", "Requests to generate, by end.", ("end",), registry=registry)
        self.queue = Gauge("skerry_queue_length", "Places of the queue in use.", registry=registry)
        self.first_token = Histogram(
            "skerry_first_token_seconds", "From a request to its first token.", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "skerry_generation_seconds", "From a request to its end.", buckets=_SECONDS, registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        now = self._model.statistics()
        yield _states("pages", "Pages of the cache.", free=now.free_pages, held=now.held_pages, cached=now.cached_pages)
        yield _states("sequences", "Sequences in the engine.", running=now.running, waiting=now.waiting)
        yield CounterMetricFamily("skerry_steps", "Steps of the engine.", now.steps)
        yield CounterMetricFamily("skerry_computed_tokens", "Of prompts and answers.", now.computed_tokens)
        yield CounterMetricFamily("skerry_cached_tokens", "Of prompts, taken from the cache.", now.cached_tokens)
        yield CounterMetricFamily("skerry_generated_tokens", "Of answers.", now.generated_tokens)
        yield CounterMetricFamily("skerry_drafted_tokens", "Guesses that steps checked.", now.drafted_tokens)
        yield CounterMetricFamily("skerry_accepted_tokens", "Drafted tokens that were right.", now.accepted_tokens)
        yield CounterMetricFamily("skerry_preemptions", "Times that a sequence gave up its pages.", now.preemptions)


def _states(name: str, meaning: str, **counts: int) -> Metric:
    family = GaugeMetricFamily(f"skerry_{name}", meaning, labels=["state"])
    for state, count in counts.items():
        family.add_metric([state], count)
    return family
