"""This module holds what the service tells Prometheus, and logs the notes on its callers' input."""

import logging
import re
import time
from collections.abc import Collection, Iterator
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bst_jax.service.live import Listener, Status
from bst_jax.service.quality import Figures
from bst_jax.serving.input_warnings import InputWarnings

logger = logging.getLogger(__name__)

_LATENCY_BUCKETS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5, 30)
_ROUND_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300)
_ID_KINDS = ("user", "item")
_MAX_LOGGED_NOTES = 100


class Metrics(Listener):
    """`Metrics` counts what happens in one service. Any thread may report to it."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._latency = self._histogram(
            "request_seconds", "The time to answer a call.", _LATENCY_BUCKETS, "route", "status"
        )
        self._round_seconds = self._histogram("round_seconds", "A round's time.", _ROUND_BUCKETS)
        self._ids = self._counter("ids", "The ids that lists were asked for.", "kind")
        self._unknown_ids = self._counter("unknown_ids", "Those that were unknown.", "kind")
        self._notes = self._counter("input_notes", "The notes on missing or ignored input.")
        self._observed = self._counter("observed_rows", "The acknowledged rows.", "table")
        self._learned = self._counter("learned_examples", "The examples that rounds have learned.")
        self._setbacks = self._counter("setbacks", "The warnings of the guard of learning.")
        self._failures = self._counter("failures", "The failed tasks and writes.", "task")
        self._logged_notes: set[str] = set()

    def report_input(self, warnings: InputWarnings) -> None:
        """Counts a call's unknown ids, and logs each kind of note once."""
        for kind, counts in warnings.counts().items():
            if kind in _ID_KINDS:
                self._ids.labels(kind).inc(counts.given)
                self._unknown_ids.labels(kind).inc(counts.unknown)
        for note in warnings.notes():
            self._notes.inc()
            kind = re.sub(r"\d+", "", note)  # Notes that differ only in a time are of one kind.
            if kind not in self._logged_notes and len(self._logged_notes) < _MAX_LOGGED_NOTES:
                self._logged_notes.add(kind)
                logger.warning("Warning: %s", note)

    def round_ended(self, examples: int, seconds: float) -> None:
        """Counts a round of learning."""
        self._learned.inc(examples)
        self._round_seconds.observe(seconds)

    def setback(self, message: str) -> None:
        """Counts a warning of the guard."""
        self._setbacks.inc()

    def failed(self, task: str, error: Exception) -> None:
        """Counts a failure."""
        self._failures.labels(task).inc()

    def observed(self, events: int, clicks: int) -> None:
        """Counts the rows of an acknowledged call of /observe."""
        self._observed.labels("events").inc(events)
        self._observed.labels("clicks").inc(clicks)

    def render(self, status: Status, figures: Figures) -> bytes:
        """Returns the counts so far and these current values, in Prometheus' text format."""
        return generate_latest(self._registry) + generate_latest(_CurrentValues(status, figures))

    def timing(self, app: ASGIApp, routes: Collection[str]) -> ASGIApp:
        """Returns middleware that times each call. All paths but `routes` share one label."""
        histogram_of = cache(self._latency.labels)

        async def timed_app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            start = time.perf_counter()
            status = 500

            async def send_and_note_status(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, send_and_note_status)
            finally:
                route = scope["path"] if scope["path"] in routes else "other"
                histogram_of(route, status).observe(time.perf_counter() - start)

        return timed_app

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"bst_{name}", description, labels, registry=self._registry)

    def _histogram(self, name: str, description: str, buckets: tuple, *labels: str) -> Histogram:
        return Histogram(
            f"bst_{name}", description, labels, registry=self._registry, buckets=buckets
        )


class _CurrentValues:
    """This Prometheus collector gives the values that describe one moment."""

    def __init__(self, status: Status, figures: Figures) -> None:
        self._status = status
        self._figures = figures

    def collect(self) -> Iterator[Metric]:
        status = self._status
        figures = self._figures
        now = time.time()
        gauges = [
            ("known_events", "The events that the model knows.", status.events),
            ("newest_event_age_seconds", "The age of the latest example.", now - status.present),
            ("weights_age_seconds", "The age of the weights.", now - status.weights_changed_at),
            (
                "learning_lag_seconds",
                "The log time from the latest learned example to the latest known one.",
                status.present - status.learned_until,
            ),
            ("learning", "1 if a round is due or running.", status.is_learning),
            ("measured_requests", "The requests behind the next two values.", figures.requests),
            ("request_auc", "The request AUC of the latest served lists.", figures.request_auc),
            ("calibration", "Their expected positives over their real ones.", figures.calibration),
        ]
        yield InfoMetricFamily("bst_run", "The run that is served.", {"run": status.run})
        for name, description, value in gauges:
            yield GaugeMetricFamily(f"bst_{name}", description, float(value))
