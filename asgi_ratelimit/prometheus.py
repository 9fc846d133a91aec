"""Prometheus metrics: `Limiter(..., on_decision=Metrics())`."""

from functools import cache
from time import monotonic
from weakref import WeakKeyDictionary

from . import metrics
from .core.decision import Decision, details_of
from .core.errors import needs_extra
from .identity.request import Request

with needs_extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

__all__ = ["Metrics"]

# A registry takes each name once, however many limiters report to it.
_registered: WeakKeyDictionary[CollectorRegistry, tuple[Counter, Histogram, Gauge]] = (
    WeakKeyDictionary()
)


class Metrics:
    """An `on_decision` observer. With several workers, set PROMETHEUS_MULTIPROC_DIR."""

    def __init__(self, *, registry: CollectorRegistry | None = None) -> None:
        registry = REGISTRY if registry is None else registry
        if registry not in _registered:
            _registered[registry] = (
                Counter(
                    "ratelimit_decisions",
                    metrics.DECISIONS,
                    metrics.LABELS,
                    registry=registry,
                ),
                Histogram(
                    "ratelimit_store_seconds",
                    metrics.STORE_LATENCY,
                    buckets=metrics.LATENCY_BUCKETS,
                    registry=registry,
                ),
                Gauge(
                    "ratelimit_degraded",
                    metrics.DEGRADED,
                    multiprocess_mode="livemostrecent",
                    registry=registry,
                ),
            )
        decisions, self._latency, self._degraded = _registered[registry]
        # Finding a counter by its labels takes longer than adding to it.
        self._counter = cache(decisions.labels)
        self._was_degraded, self._set_again_at = False, 0.0

    def __call__(self, request: Request | None, decision: Decision) -> None:
        self._counter(*metrics.labels(decision)).inc()
        if (seconds := details_of(decision).store_seconds) is not None:
            self._latency.observe(seconds)
            # An unchanged value is repeated now and then, since the latest of any worker wins.
            if decision.degraded != self._was_degraded or monotonic() > self._set_again_at:
                self._was_degraded, self._set_again_at = decision.degraded, monotonic() + 1
                self._degraded.set(decision.degraded)
