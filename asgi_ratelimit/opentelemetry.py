"""OpenTelemetry metrics: `Limiter(..., on_decision=Metrics())`."""

from . import metrics
from .core.decision import Decision, details_of
from .core.errors import needs_extra
from .identity.request import Request

with needs_extra("opentelemetry"):
    from opentelemetry.metrics import MeterProvider, get_meter

__all__ = ["Metrics"]


class Metrics:
    """An `on_decision` observer. It reports to the global meter provider unless given another."""

    def __init__(self, *, meter_provider: MeterProvider | None = None) -> None:
        meter = get_meter("asgi_ratelimit", meter_provider=meter_provider)
        self._decisions = meter.create_counter(
            "ratelimit.decisions", "{decision}", metrics.DECISIONS
        )
        self._latency = meter.create_histogram(
            "ratelimit.store.duration",
            "s",
            metrics.STORE_LATENCY,
            explicit_bucket_boundaries_advisory=metrics.LATENCY_BUCKETS,
        )
        self._degraded = meter.create_gauge("ratelimit.degraded", description=metrics.DEGRADED)

    def __call__(self, request: Request | None, decision: Decision) -> None:
        self._decisions.add(1, dict(zip(metrics.LABELS, metrics.labels(decision), strict=True)))
        if (seconds := details_of(decision).store_seconds) is not None:
            self._latency.record(seconds)
            self._degraded.set(int(decision.degraded))
