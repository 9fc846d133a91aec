"""asgi_ratelimit with a second limit in the plan. The style says which."""

from asgi_ratelimit import Limiter, RateLimitMiddleware

from ..setups import Contender, Setup
from ..witness import Witness
from .bare import starlette_app
from .ours import PLAN, policy_for

# Each is larger than the first limit, which the trial expects to be the one that refuses.
_SECOND_LIMITS = {
    "rate": "4000/6 days",
    "quota": "4000/month",
    "billing": {"quota": "4000/month", "anchor": "caller.since", "alert_at": ["80%"]},
}
# The limiter rightly warns that the embedded stores do not keep a quota for good.
_FORGETFUL = "empties this store"


def build(setup: Setup) -> Contender:
    policy = policy_for(setup)
    policy["plans"][PLAN] = [policy["plans"][PLAN], _SECOND_LIMITS[setup.style]]
    for number, customer in enumerate(policy["customers"].values()):
        customer["attrs"] = {"since": f"2024-01-{1 + number % 31:02d}"}
    limiter = Limiter(policy, store=setup.store, on_threshold=lambda caller, usage, share: None)
    app = starlette_app()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    audit = Witness(limiter, [PLAN], setup.keys, expected=_FORGETFUL).audit
    return Contender(app, starlette_app(), audit=audit)
