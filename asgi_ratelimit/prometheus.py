"""Prometheus metrics: `Limiter(..., on_decision=Metrics())`."""

from weakref import WeakKeyDictionary

from .core.decision import Decision
from .engine import metrics
from .identity.request import Request
from .runtime.extras import needs_extra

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
                    ("plan", "limit", "outcome"),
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
        self._decisions, self._latency, self._degraded = _registered[registry]

    def __call__(self, request: Request | None, decision: Decision) -> None:
        self._decisions.labels(**metrics.labels(decision)).inc()
        if decision._store_seconds is not None:
            self._latency.observe(decision._store_seconds)
            self._degraded.set(decision.degraded)
