"""The service's Prometheus metrics."""

import functools
from collections.abc import Iterator, Mapping

import prometheus_client
from prometheus_client.core import Metric

from manyarms.bandits.live.decision_log import DEFAULT_NAME
from manyarms.bandits.live.status import Status

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_COUNTS = {
    "rewarded": ("counter", "Decisions that got a reward."),
    "defaulted": ("counter", "Decisions that took the default reward."),
    "skipped": ("counter", "Decisions that were logged but not learnt."),
    "late": ("counter", "Rewards that came after their window."),
    "extra": ("counter", "Rewards that came after another one, which stands."),
    "decisions": ("gauge", "Slots filled."),
    "waiting": ("gauge", "Decisions that wait for a reward."),
    "deferred": ("gauge", "Decisions that have not been activated."),
}


class Metrics:
    """Prometheus metrics: this process's request latencies, and the whole store's counts."""

    def __init__(self) -> None:
        self._registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self._registry)
        histogram = prometheus_client.Histogram(
            "manyarms_request_seconds",
            "The time until an answer begins.",
            ["route", "status"],
            registry=self._registry,
            buckets=_BUCKETS,
        )
        self._series = functools.cache(histogram.labels)
        self._statuses: Mapping[str, Status] = {}
        self._registry.register(self)

    def count(self, route: str, status: int, seconds: float) -> None:
        self._series(route, status).observe(seconds)

    def text(self, statuses: Mapping[str, Status]) -> bytes:
        """Render the metrics in Prometheus's text format. All bandits but `default` get a `bandit` label."""
        self._statuses = statuses
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        labelled = [
            ({} if name == DEFAULT_NAME else {"bandit": name}, own) for name, own in self._statuses.items()
        ]
        for name, (kind, meaning) in _COUNTS.items():
            family = Metric(f"manyarms_{name}", meaning, kind)
            for labels, status in labelled:
                family.add_sample(family.name + "_total" * (kind == "counter"), labels, getattr(status, name))
            yield family
        lift = Metric("manyarms_lift", "Reward per event beyond the baseline's.", "gauge")
        for labels, status in labelled:
            for estimate in ("value", "low", "high"):
                if (value := getattr(status.lift, estimate, None)) is not None:
                    lift.add_sample(lift.name, labels | {"estimate": estimate}, value)
        yield lift
        cost = Metric("manyarms_mean_cost", "The mean cost of a decision, if there is a budget.", "gauge")
        for labels, status in labelled:
            if status.spending and status.spending.mean_cost is not None:
                cost.add_sample(cost.name, labels, status.spending.mean_cost)
        yield cost
