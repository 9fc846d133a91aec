"""asgi_ratelimit as it comes: gcra, the default headers and the default fallback.

Keys are listed under `customers`, so each is checked, where the peers believe any header.
The style "gateway" believes it too, and the style "flask" is the WSGI middleware.
"""

from typing import Any

from asgi_ratelimit import Limiter, RateLimitMiddleware, WSGIRateLimitMiddleware

from .. import traffic
from ..setups import Contender, Setup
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


def build(setup: Setup) -> Contender:
    limiter = Limiter(policy_for(setup), store=setup.store)
    audit = Witness(limiter, [PLAN], setup.keys).audit
    if setup.style == "flask":
        flask = flask_app()
        flask.wsgi_app = WSGIRateLimitMiddleware(flask.wsgi_app, limiter=limiter)
        return Contender(flask, flask_app(), traffic.environs, is_wsgi=True, audit=audit)
    app = starlette_app()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    return Contender(app, starlette_app(), audit=audit)
