"""asgi_ratelimit as it comes: gcra, the default headers and the default fallback.

Keys are listed under `customers`, so each is checked, where the peers believe any header.
The style "gateway" believes it too, the style "flask" is the WSGI middleware, and the style
"metrics" reports every decision to Prometheus.
"""

from typing import Any

from prometheus_client import REGISTRY

from asgi_ratelimit import Limiter, RateLimitMiddleware, WSGIRateLimitMiddleware
from asgi_ratelimit.prometheus import Metrics

from .. import traffic
from ..setups import Contender, InvalidRun, Setup
from ..witness import Witness
from .bare import flask_app, starlette_app

PLAN = "paid"


def policy_for(setup: Setup) -> dict[str, Any]:
    limit = {"rate": f"{setup.daily_quota}/day", "algorithm": setup.algorithm or "gcra"}
    policy: dict[str, Any] = {"plans": {PLAN: limit}}
    if setup.style == "gateway":
        policy["identity"] = {"api_key": ["header:X-API-Key"], "api_key_plan": PLAN}
    else:
        # The one extra is spent to see that the limiter refuses.
        policy["customers"] = {
            f"customer-{number}": {"plan": PLAN, "api_keys": [traffic.KEY_FORMAT % number]}
            for number in range(setup.keys + 1)
        }
    return policy


def _counted_by_prometheus() -> dict[int, int]:
    samples = [sample for metric in REGISTRY.collect() for sample in metric.samples]
    decisions = [sample for sample in samples if sample.name == "ratelimit_decisions_total"]
    counted = {
        status: int(sum(each.value for each in decisions if each.labels["outcome"] == outcome))
        for status, outcome in ((200, "allowed"), (429, "refused"))
    }
    timed = REGISTRY.get_sample_value("ratelimit_store_seconds_count") or 0
    if timed < counted[200]:
        raise InvalidRun(f"the store was timed for {timed:.0f} of {counted[200]} admissions")
    return counted


def build(setup: Setup) -> Contender:
    has_metrics = setup.style == "metrics"
    observers = {"on_decision": Metrics()} if has_metrics else {}
    limiter = Limiter(policy_for(setup), store=setup.store, **observers)
    audit = Witness(limiter, [PLAN], setup.keys).audit
    if setup.style == "flask":
        flask = flask_app()
        flask.wsgi_app = WSGIRateLimitMiddleware(flask.wsgi_app, limiter=limiter)
        return Contender(flask, flask_app(), traffic.environs, is_wsgi=True, audit=audit)
    app = starlette_app()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    counted = _counted_by_prometheus if has_metrics else None
    return Contender(app, starlette_app(), audit=audit, counted=counted)
