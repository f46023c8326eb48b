"""The service's figures, for Prometheus."""

import functools
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from manyarms.bandits.live.totals import Status

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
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
        self._status: Status | None = None
        self._registry.register(self)

    def count(self, route: str, status: int, seconds: float) -> None:
        self._series(route, status).observe(seconds)

    def text(self, status: Status | None) -> bytes:
        """The exposition. The store's figures are left out while it cannot give them."""
        self._status = status
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> list[Metric]:
        if (status := self._status) is None:
            return []
        counters = {
            "rewarded": "Decisions that got a reward.",
            "defaulted": "Decisions that took the default reward.",
            "skipped": "Rewards that were logged but not learnt.",
        }
        gauges = {
            "decisions": "Slots filled.",
            "waiting": "Decisions that wait for a reward.",
            "deferred": "Decisions that have not been activated.",
        }
        families: list[Any] = [
            family(f"manyarms_{name}", text, getattr(status, name))
            for family, names in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges))
            for name, text in names.items()
        ]
        lift = GaugeMetricFamily(
            "manyarms_lift", "Reward per event beyond the baseline's.", labels=["estimate"]
        )
        for name in ("value", "low", "high"):
            if (value := getattr(status.lift, name, None)) is not None:
                lift.add_metric([name], value)
        return [*families, lift]
