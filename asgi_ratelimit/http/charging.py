"""`charge`: a named limit that only the app can choose, once it has read the request's body."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Final

from ..admission.admit import admit
from ..admission.amounts import amounts_of
from ..admission.receipt import Receipt
from ..admission.scope import Scope
from ..admission.subject import Subject
from ..core.errors import CURRENT_REQUEST, ConfigError, RateLimitExceeded, suggest
from ..runtime.io import ASYNCIO, BLOCKING, IO, run_blocking
from .exchange import Exchange
from .nesting import outside_in

_NO_REQUEST: Final = (
    "charge({!r}) was called outside a request, or in an app without the rate-limit middleware; "
    "add the middleware, or use limiter.check or limiter.hold, which take a key"
)
_TOO_EARLY: Final = (
    "charge({!r}) was called before the request's caller was known; call it from the endpoint, "
    "or in FastAPI from a dependency that is listed after limit_by"
)


def charge(name: str, cost: int = 1, **units: int) -> None:
    """Charge this request to a named limit, as if its route had it. Raises RateLimitExceeded."""
    run_blocking(_charge(BLOCKING, name, cost, units))


async def acharge(name: str, cost: int = 1, **units: int) -> None:
    """`charge`, for async code."""
    await _charge(ASYNCIO, name, cost, units)


async def _charge(io: IO, name: str, cost: Any, units: Mapping[str, Any]) -> None:
    exchange = _exchange_with(name)
    policy, engine, receipt = exchange.identities.policy, exchange.gate.engine, exchange.receipt
    engine.charged_names.add(name)
    if receipt is None:
        is_before_djangos_view = exchange.route is None and policy.enabled and engine.is_enabled
        if exchange.deferral is not None or is_before_djangos_view:
            raise ConfigError(_TOO_EARLY.format(name))
        return  # the request is exempt, or limits are off
    if not receipt.outcome.allowed:  # the app has gone on after `limit_by` refused it
        raise RateLimitExceeded(receipt.decision())
    subject = _subject(exchange, receipt, name)
    subject = replace(subject, amounts=amounts_of(subject, cost, units, engine.log))
    # No client is watched while it waits, since the app is the one that receives by now.
    later = await admit(io, engine, subject)
    if not later.outcome.allowed:
        exchange.count_as_denied()
        raise RateLimitExceeded(later.decision())
    await exchange.join(io, later)


def _exchange_with(name: str) -> Exchange:
    """Of the limiters that the request has passed, the innermost that has this named limit."""
    current = CURRENT_REQUEST.get(None)
    if not isinstance(current, Exchange):
        raise ConfigError(_NO_REQUEST.format(name))
    having = [each for each in outside_in(current) if name in each.identities.policy.limits]
    if having:
        # Where one limiter is installed twice, its first pass is the one that knows the caller.
        return next(each for each in having if each.gate.engine is having[-1].gate.engine)
    policy = current.identities.policy
    if name in policy.plans:
        raise ConfigError(
            f"charge: {name!r} is a plan, which the request has paid already; name a limit from "
            "[limits], or use add_cost"
        )
    fix = suggest(str(name), policy.limits)
    raise ConfigError(f"{policy.source}: no named limit is called {name!r:.60}; {fix}")


def _subject(exchange: Exchange, receipt: Receipt, name: str) -> Subject:
    """The request's own caller and plan, under the one named limit."""
    policy, subject = exchange.identities.policy, receipt.subject
    scope = Scope(policy, (policy.limits[name],), plan=receipt.applicable.plan, charges_plan=False)
    parameters, table = subject.parameters or {}, exchange.gate.router.app_map.table
    # The request was matched to the app's routes only if one of them has a mark.
    by_path = any(x.per.startswith("path:") for x in scope.limits_for(subject.identity).limits)
    if by_path and table and (found := table.find(exchange.request, exchange.request.path)):
        _, of_route = found
        parameters = {**of_route, **parameters}
    return replace(subject, scope=scope, parameters=parameters, is_further_charge=True)
