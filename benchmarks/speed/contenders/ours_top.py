"""asgi_ratelimit as it comes, with the same limiter less its counting for `top` as the bare app.

No setting turns that counting off, so this reaches into the limiter. The two run in one process,
since processes differ by more than the counting costs.
"""

import operator

from starlette.applications import Starlette

from asgi_ratelimit import Limiter, RateLimitMiddleware
from asgi_ratelimit.limiter import engine_of

from ..setups import Contender, InvalidRun, Setup
from ..witness import Witness
from .bare import starlette_app
from .ours import PLAN, policy_for


def build(setup: Setup) -> Contender:
    counting, uncounting = (
        Limiter(policy_for(setup), store=setup.store, prefix=name) for name in ("with", "without")
    )
    # As near to no call as can be: a function in C that takes the same two arguments.
    vars(engine_of(uncounting).start().activity)["count"] = operator.is_
    witness = Witness(counting, [PLAN], setup.keys)

    def audit() -> str:
        if not counting.top(by="allowed") or uncounting.top(by="allowed"):
            raise InvalidRun("exactly one of the two limiters must count for top")
        return witness.audit()

    return Contender(_app(counting), _app(uncounting), audit=audit)


def _app(limiter: Limiter) -> Starlette:
    app = starlette_app()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    return app
