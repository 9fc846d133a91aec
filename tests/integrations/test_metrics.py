import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry

from asgi_ratelimit import Caller, Limiter, opentelemetry, prometheus

POLICY = {"plans": {"free": "2/hour"}, "limits": {"trial": {"rate": "0/hour", "shadow": True}}}
EXPECTED = {
    ("free", "free", "allowed"): 2,
    ("free", "free", "refused"): 1,
    ("free", "trial", "would_refuse"): 1,
    ("free", "free", "unavailable"): 1,
}


@pytest.fixture
def traffic(site, make, tmp_path):
    def send(observer):
        # Neither the caller, their spelling of the plan nor the path may become a label.
        spellings = iter(["Free", "FREE", " free"])
        identify = lambda request: Caller("ann", plan=next(spellings))  # noqa: E731
        app = site(make(POLICY, identify=identify, on_decision=observer))
        assert [app.get(f"/{n}").status for n in range(3)] == [404, 404, 429]
        app.limiter.check("trial", "ann")
        (tmp_path / "file").touch()
        broken = POLICY | {"store": f"file://{tmp_path}/file", "on_store_error": "deny"}
        Limiter(broken, on_decision=observer).check("free", "ann")

    return send


@pytest.mark.parametrize("has_workers", [False, True])
def test_prometheus(traffic, has_workers, monkeypatch, tmp_path):
    if has_workers:
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    registry = CollectorRegistry()
    prometheus.Metrics(registry=registry)
    traffic(prometheus.Metrics(registry=registry))
    samples = [sample for metric in registry.collect() for sample in metric.samples]
    decisions = [sample for sample in samples if sample.name == "ratelimit_decisions_total"]
    assert {tuple(sample.labels.values()): sample.value for sample in decisions} == EXPECTED
    assert registry.get_sample_value("ratelimit_store_seconds_count") == 5
    assert registry.get_sample_value("ratelimit_degraded") == 1
    buckets = {x.labels["le"]: x.value for x in samples if x.name.endswith("_bucket")}
    assert [*buckets][:2] + [*buckets][-2:] == ["1e-05", "5e-05", "1.0", "+Inf"]
    assert [*buckets.values()] == sorted(buckets.values())
    assert buckets["+Inf"] == 5
    assert registry.get_sample_value("ratelimit_store_seconds_sum") > 0
    only_one = registry.restricted_registry(["ratelimit_degraded"])
    assert [metric.name for metric in only_one.collect()] == ["ratelimit_degraded"]


def test_opentelemetry(traffic):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])
    traffic(opentelemetry.Metrics(meter_provider=provider))
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    assert {
        tuple(p.attributes.values()): p.value for p in points["ratelimit.decisions"]
    } == EXPECTED
    assert points["ratelimit.store.duration"][0].count == 5
    assert points["ratelimit.degraded"][0].value == 1
