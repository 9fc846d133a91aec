"""Prometheus metrics: `Limiter(..., on_decision=Metrics())`."""

import os
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from time import monotonic
from weakref import WeakKeyDictionary

from . import metrics
from .core.decision import Decision, details_of
from .core.errors import needs_extra
from .identity.request import Request

with needs_extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, Metric
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
    )

__all__ = ["Metrics"]

_DECISIONS = "ratelimit_decisions"
_LATENCY = "ratelimit_store_seconds"
_DEGRADED = "ratelimit_degraded"


class Metrics:
    """An `on_decision` observer. With several workers, set PROMETHEUS_MULTIPROC_DIR."""

    def __init__(self, *, registry: CollectorRegistry | None = None) -> None:
        registry = REGISTRY if registry is None else registry
        if registry not in _registered:
            is_shared = any(name.upper() == "PROMETHEUS_MULTIPROC_DIR" for name in os.environ)
            _registered[registry] = (_SharedCounts if is_shared else _Counts)(registry)
        self._counts = _registered[registry]

    def __call__(self, request: Request | None, decision: Decision) -> None:
        seconds = details_of(decision).store_seconds
        self._counts.add(metrics.labels(decision), seconds, decision.degraded)


class _Counts:
    """Plain numbers, which are read at a scrape. The library's own metrics take far longer."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._lock = threading.Lock()
        self._decisions: defaultdict[tuple[str, ...], int] = defaultdict(int)
        self._in_bucket = [0] * (len(metrics.LATENCY_BUCKETS) + 1)
        self._seconds = 0.0
        self._is_degraded = False
        registry.register(self)

    def add(self, labels: tuple[str, ...], seconds: float | None, is_degraded: bool) -> None:
        with self._lock:
            self._decisions[labels] += 1
            if seconds is not None:
                self._in_bucket[bisect_left(metrics.LATENCY_BUCKETS, seconds)] += 1
                self._seconds += seconds
                self._is_degraded = is_degraded

    def collect(self) -> Iterator[Metric]:
        bounds = [*(str(float(bound)) for bound in metrics.LATENCY_BUCKETS), "+Inf"]
        with self._lock:
            counts, seconds = dict(self._decisions), self._seconds
            buckets = list(zip(bounds, accumulate(self._in_bucket), strict=True))
        decisions = CounterMetricFamily(_DECISIONS, metrics.DECISIONS, labels=metrics.LABELS)
        for labels, count in counts.items():
            decisions.add_metric(labels, count)
        yield decisions
        yield HistogramMetricFamily(_LATENCY, metrics.STORE_LATENCY, buckets, seconds)
        yield GaugeMetricFamily(_DEGRADED, metrics.DEGRADED, int(self._is_degraded))

    describe = collect  # so that the registry knows the names


class _SharedCounts:
    """The library's own metrics, since only those reach the files that workers share."""

    def __init__(self, registry: CollectorRegistry) -> None:
        decisions = Counter(_DECISIONS, metrics.DECISIONS, metrics.LABELS, registry=registry)
        # Finding a counter by its labels takes longer than adding to it.
        self._counter = cache(decisions.labels)
        self._latency = Histogram(
            _LATENCY, metrics.STORE_LATENCY, buckets=metrics.LATENCY_BUCKETS, registry=registry
        )
        self._degraded = Gauge(
            _DEGRADED, metrics.DEGRADED, multiprocess_mode="livemostrecent", registry=registry
        )
        self._was_degraded, self._set_again_at = False, 0.0

    def add(self, labels: tuple[str, ...], seconds: float | None, is_degraded: bool) -> None:
        self._counter(*labels).inc()
        if seconds is not None:
            self._latency.observe(seconds)
            # An unchanged value is repeated now and then, since the latest of any worker wins.
            if is_degraded != self._was_degraded or monotonic() > self._set_again_at:
                self._was_degraded, self._set_again_at = is_degraded, monotonic() + 1
                self._degraded.set(is_degraded)


# A registry takes each name once, however many limiters report to it.
_registered: WeakKeyDictionary[CollectorRegistry, _Counts | _SharedCounts] = WeakKeyDictionary()
