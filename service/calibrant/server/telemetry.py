"""The service's own Prometheus metrics: HTTP traffic, webhooks and the process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from calibrant.runtime.dispatcher import ReceiverWorker
from calibrant.runtime.memory import MemoryBudget

HTTP_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
_DURATION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0)


class Telemetry:
    def __init__(self, receiver_workers: Sequence[ReceiverWorker]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._requests = Counter(
            "calibrant_http_requests",
            "Requests answered.",
            ("method", "route", "status"),
            registry=self.registry,
        )
        self._durations = Histogram(
            "calibrant_http_request_duration_seconds",
            "Time from a request's headers to its reply.",
            ("method", "route"),
            registry=self.registry,
            buckets=_DURATION_BUCKETS,
        )
        # `labels` costs more than the updates themselves, so its results are cached.
        self._labelled_metrics: dict[tuple[str, str, int], tuple[Counter, Histogram]] = {}
        self.registry.register(_WebhookCollector(receiver_workers))
        ProcessCollector(registry=self.registry)

    def register_memory_budget(self, memory: MemoryBudget) -> None:
        Gauge(
            "calibrant_memory_used_bytes",
            "The loaded monitors, plus the reserve for the process and its requests.",
            registry=self.registry,
        ).set_function(lambda: memory.used_bytes)
        Gauge(
            "calibrant_memory_budget_bytes", "The max_memory setting.", registry=self.registry
        ).set(memory.max_bytes)

    def record_request(self, method: str, route: str, status: int, seconds: float) -> None:
        """`route` must be a template and never a path, to bound the labels' cardinality."""
        labels = (method if method in HTTP_METHODS else "other", route, status)
        if labels not in self._labelled_metrics:
            self._labelled_metrics[labels] = (
                self._requests.labels(*labels),
                self._durations.labels(*labels[:2]),
            )
        counter, histogram = self._labelled_metrics[labels]
        counter.inc()
        histogram.observe(seconds)


@dataclass(frozen=True, eq=False)
class _WebhookCollector:
    """Reads each receiver's delivery state at scrape time."""

    workers: Sequence[ReceiverWorker]

    def collect(self) -> Iterator[Metric]:
        attempts = CounterMetricFamily(
            "calibrant_webhook_attempts", "Attempts to send.", labels=("receiver", "result")
        )
        backlog = GaugeMetricFamily(
            "calibrant_webhook_backlog", "Messages not yet delivered.", labels=("receiver",)
        )
        rejected = GaugeMetricFamily(
            "calibrant_webhook_rejected",
            "Messages rejected and not yet sent again.",
            labels=("receiver",),
        )
        up = GaugeMetricFamily(
            "calibrant_webhook_up", "0 if the last attempt failed, else 1.", labels=("receiver",)
        )
        for worker in self.workers:
            for result in ("delivered", "failed", "rejected", "gone"):
                attempts.add_metric((worker.name, result), worker.attempt_counts[result])
            backlog.add_metric((worker.name,), worker.count_queued_messages())
            rejected.add_metric((worker.name,), worker.count_rejected_messages())
            up.add_metric(
                (worker.name,), not worker.last_attempt or worker.last_attempt.result == "delivered"
            )
        yield from (attempts, backlog, rejected, up)
