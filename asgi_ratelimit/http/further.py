"""What can be done about a request once it is inside the app: asking how it was decided, and
charging it again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final
from urllib.parse import unquote

from ..admission.receipt import Admission
from ..admission.work import RateLimitExceeded
from ..calls.call import amounts_of, check_counted
from ..core.decision import Decision, make_decision
from ..core.errors import CannotDecide, ConfigError, suggest
from ..core.step import Outcome, tightest
from ..core.units import BUILT_IN_UNITS, COST, NEVER, REQUESTS
from ..identity.callers import Identity
from ..policy.checklist import LimitSet
from ..policy.routes import canonical_path
from ..runtime.io import ASYNCIO, BLOCKING, IO, Coro, run_blocking
from .exchange import Exchange, current_exchange
from .headers import Headers

# The statuses with which frameworks add or remove a slash.
REDIRECTS: Final = frozenset({301, 307, 308})

_NO_REQUEST: Final = (
    "charge({!r}) was called outside a request, or in an app without the rate-limit middleware; "
    "add the middleware, or use limiter.check or limiter.hold, which take a key"
)
_NO_END: Final = (
    "charge: {!r} limits concurrent work, but this task has outlived its request, so nothing would "
    "free the slot; use @limiter.throttle, or `with limiter.hold(name, key)`"
)
_SEVERAL_LIMITERS: Final = (
    "charge({!r}): these belong to different limiters, which cannot be charged in one step; call "
    "charge once for each limiter"
)
_TOO_EARLY: Final = (
    "charge({!r}) was called before the request's caller was known; call it from the endpoint, "
    "or in FastAPI from a dependency that is listed after limit_by"
)


def current_decision() -> Decision | None:
    """The decision that admitted this request. None outside one, or if it has not been charged."""
    exchange = current_exchange()
    admissions = [x.admission for x in (exchange.passes() if exchange else ()) if x.admission]
    if not admissions:
        return None
    # A request that has passed several limiters is described by the tightest, as in its headers.
    verdicts = [verdict for each in admissions for verdict in each.outcome.verdicts]
    allowed, least = all(each.outcome.allowed for each in admissions), tightest(verdicts)
    with_least = (each for each in admissions if allowed and least in each.outcome.verdicts)
    deciding = next(with_least, admissions[-1])
    outcome = Outcome(allowed, verdicts, degraded=any(x.outcome.degraded for x in admissions))
    plan = deciding.demand.checklist.plan
    return make_decision(outcome, plan, deciding.identity.caller, plan)


def charge(name: str | Sequence[str], cost: int = 1, **units: int) -> None:
    """Charge this request to a named limit, as if its route had it. Raises RateLimitExceeded.

    Of a list of names, all are charged or none.
    """
    run_blocking(_charge(BLOCKING, name, cost, units))


async def acharge(name: str | Sequence[str], cost: int = 1, **units: int) -> None:
    """`charge`, for async code."""
    await _charge(ASYNCIO, name, cost, units)


async def _charge(io: IO, name: Any, cost: Any, units: Mapping[str, Any]) -> None:
    names = _names_in(name)
    exchange, *others = map(_exchange_with, names)
    if any(each is not exchange for each in others):
        raise ConfigError(_SEVERAL_LIMITERS.format(name))
    exchange.engine.charged_names.update(names)
    try:
        await _charge_to(io, exchange, name, cost, units)
    except CannotDecide as error:
        if reply := exchange.undecided(error):
            # The innermost middleware is the one that will answer.
            raise (current_exchange() or exchange).interrupt(reply) from None


async def _charge_to(
    io: IO, exchange: Exchange, name: Any, cost: Any, units: Mapping[str, Any]
) -> None:
    """Raises RateLimitExceeded or CannotDecide."""
    policy, engine, admission = exchange.policy, exchange.engine, exchange.admission
    if admission is None:
        is_before_djangos_view = exchange.route is None and policy.enabled and engine.is_enabled
        if exchange.is_named_by_app or is_before_djangos_view:
            raise ConfigError(_TOO_EARLY.format(name))
        return  # the request is exempt, or limits are off
    if not admission.outcome.allowed:  # the app has gone on after `limit_by` refused it
        raise RateLimitExceeded(admission.decision())
    identity, plan = admission.identity, admission.demand.checklist.plan
    named = tuple(policy.limits[each] for each in _names_in(name))
    limit_set = LimitSet(policy, named, plan=plan, charges_plan=False)
    checklist = limit_set.checklist(plan, identity.own)
    if any(limit.per.startswith("path:") for limit in checklist.limits):
        _find_parameters(exchange)
    amounts = amounts_of(exchange, identity, checklist, cost, units)
    if len(named) > 1:  # a forgotten unit would leave one of them uncharged
        for each in named:
            check_counted(replace(limit_set, named=(each,)).checklist(plan, identity.own), amounts)
    if exchange.is_closed and checklist.takes_slots:
        raise ConfigError(_NO_END.format(name))
    paid = _paid_of_plan(exchange, admission, units)
    if exchange.route and any(amount < NEVER for amount in paid.values()):
        limit_set = replace(limit_set, plan=exchange.route.plan, charges_plan=True)
    demand = exchange.demand(identity, limit_set, amounts, paid)
    # No client is watched while it waits, since the app is the one that receives by now.
    if reply := await exchange.charge(io, identity, demand, watches_client=False):
        raise RateLimitExceeded(reply.decision())


def _names_in(given: Any) -> list[str]:
    names = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"charge: expected a limit's name or a list of them, not {given!r:.60}")
    return list(dict.fromkeys(names))


def _paid_of_plan(exchange: Exchange, first: Admission, units: Iterable[str]) -> dict[str, int]:
    """By budget. The plan is owed nothing more, except in units that the route does not declare."""
    undeclared = set(units).difference(
        BUILT_IN_UNITS, exchange.route.costs if exchange.route else ()
    )
    paid = exchange.receipt.paid()
    return {
        limit.budget: paid.get(limit.budget, 0) if limit.unit in undeclared else NEVER
        for limit in first.demand.checklist.limits
        if limit.in_plan
    }


def _exchange_with(name: str) -> Exchange:
    """Of the limiters that the request has passed, the innermost that has this named limit."""
    current = current_exchange()
    if current is None:
        raise ConfigError(_NO_REQUEST.format(name))
    having = [each for each in current.passes() if name in each.policy.limits]
    if having:
        # Where one limiter is installed twice, its first pass is the one that knows the caller.
        return next(each for each in having if each.engine is having[-1].engine)
    policy = current.policy
    if name in policy.plans:
        raise ConfigError(
            f"charge: {name!r} is a plan, which the request has paid already; name a limit from "
            "[limits], or use add_cost"
        )
    fix = suggest(str(name), policy.limits)
    raise ConfigError(f"{policy.source}: no named limit is called {name!r:.60}; {fix}")


def _find_parameters(exchange: Exchange) -> None:
    """The request was matched to the app's routes only if one of them has a mark."""
    if found := exchange.gate.router.app_map.find(exchange.request):
        exchange.parameters = {**found.parameters, **exchange.parameters}


async def charge_named_caller(
    exchange: Exchange, identify: Callable[[Exchange], Coro[Identity]]
) -> None:
    """For `limit_by`: finish each charge that waits for the caller. Raises RateLimitExceeded."""
    waiting = [each for each in exchange.passes() if each.deferred is not None]
    reply = None
    try:
        for each in waiting:
            if reply := await each.finish_deferred(ASYNCIO, await identify(each)):
                break
    except CannotDecide as error:
        reply = exchange.undecided(error)
    for each in waiting:
        each.deferred = None
        if each.admission is None or not each.admission.outcome.allowed:
            await each.withdraw(ASYNCIO)
    if reply is not None:
        raise exchange.interrupt(reply)


async def refund_if_respelt(io: IO, exchange: Exchange, headers: Headers) -> None:
    """If this redirect only corrects the spelling of the path, leave the request costing what a
    404 does, or nothing if its route is free. Call it before the response starts.

    The router spares such a request beforehand where it can be sure of the redirect. Behind other
    middleware it cannot, since that may correct the path itself and have the route served.
    """
    admission = exchange.admission
    if admission is None or exchange.reply or not _is_respelt(exchange, headers):
        return
    await exchange.refund(io)
    if any(charge.limit.in_plan and charge.amount for charge in admission.demand.charges):
        identity = admission.identity
        demand = exchange.demand(identity, LimitSet(exchange.policy), {COST: 1, REQUESTS: 1})
        await exchange.charge(io, identity, demand, watches_client=False)


def _is_respelt(exchange: Exchange, headers: Headers) -> bool:
    """Whether the request paid for a rule, and this redirect is to the same path."""
    route, router, raw = exchange.route, exchange.gate.router, exchange.request.raw
    if route is None or not (route.limits or route.costs or route.plan):
        return False
    if router.expects_redirects or not router.app_map.redirects(exchange.request):
        return False
    url = next((value for name, value in headers if name.lower() == b"location"), b"")
    url, _, _ = url.partition(b"?")
    if url.startswith((b"http://", b"https://")):
        _, _, _, url = (url + b"/").split(b"/", 3)
    target, path = canonical_path(unquote(url)), exchange.request.path
    root = raw.get("root_path") or raw.get("SCRIPT_NAME") or ""
    # A mount may since have added part of the path to the root, so `root + path` would repeat it.
    whole = raw.get("path") or root + raw.get("PATH_INFO", "")
    return bool(url) and target in map(canonical_path, (path, root + path, whole))
