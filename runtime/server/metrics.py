"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine.engine import Engine

_GAUGES = {
    "running_sequences": "Replies that have a slot",
    "waiting_sequences": "Replies that wait for a slot",
    "prefix_cache_bytes": "Memory of the cached states",
}
_COUNTERS = {
    "steps": "Forward passes",
    "prompt_tokens": "Prompt tokens that were computed",
    "cached_tokens": "Prompt tokens of finished replies that came from the prefix cache",
    "generated_tokens": "Tokens that were sampled",
    "draft_tokens": "Draft tokens that were verified",
    "accepted_draft_tokens": "Draft tokens that were accepted",
}
_LATENCY_BUCKETS = [2.0**power for power in range(-6, 10)]


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry = engine, CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.errors = Counter("csaport_http_errors", "Error responses", ["status"], registry=self._registry)
        self.first_token_seconds = Histogram(
            "csaport_first_token_seconds",
            "Time to a request's first output",
            buckets=_LATENCY_BUCKETS,
            registry=self._registry,
        )

    def collect(self) -> Iterator[Metric]:
        statistics = self._engine.get_statistics()
        for family, descriptions in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, description in descriptions.items():
                yield family(f"csaport_{name}", description, getattr(statistics, name))
        finished = CounterMetricFamily("csaport_finished_sequences", "Replies that have ended", labels=["reason"])
        for reason, count in statistics.finished_sequences.items():
            finished.add_metric([reason], count)
        yield finished

    def format_text(self) -> bytes:
        return generate_latest(self._registry)
