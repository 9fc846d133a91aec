"""`check` and `routes`: what a policy and an app's marks come to, their mistakes, and warnings of
what is valid but unlikely to do what its author wants."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated

from typer import Argument, Option

from ..core.limit import UNLIMITED, Limit
from ..core.units import SECOND, spell_period
from ..policy.model import Limits, Policy, StoreSettings, lost_at_reboot
from ..routing import validation
from ..routing.django import django_order_warnings
from ..routing.marks import alive, registry
from ..routing.route_policy import RoutePolicy, route_policy_for
from ..routing.table import placement_warnings
from .arguments import (
    AppFolder,
    AppOptions,
    IsFactory,
    PolicyOptions,
    engines_in,
    has_django_middleware,
    read_routes,
)
from .callers import anchor_problems, missing_anchors
from .connection import try_store
from .explain import cost_facts
from .output import (
    MOST_NETWORKS,
    Cell,
    Facts,
    Failure,
    Report,
    counted,
    limit_facts,
    some_of,
    spell_costs,
    spell_limit,
    spell_share,
    switch_warnings,
)

Strict = Annotated[bool, Option("--strict", help="Exit with 1 on warnings too.")]
_LOGIN = re.compile(
    r"(?<![a-z])(log[-_ ]?[io]ns?|sign[-_ ]?ins?|auth|authenticate|passwords?|passwd|otp|totp"
    r"|[2m]fa)(?![a-z])",
    re.IGNORECASE,
)
_REACH = {
    "default": "this app on this host, until it reboots",
    "memory": "one process",
    "file": "this host, until it reboots",
    "sqlite": "this host",
}


def check(
    report: Report,
    file: PolicyOptions,
    connect: Annotated[
        bool, Option("--connect", help="Try the store, and say what it supports.")
    ] = False,
    strict: Strict = False,
) -> None:
    """Find every mistake in a policy, and show the most that each plan can admit."""
    policy, found, report.is_strict = file.load(), None, strict
    report.warnings += _policy_warnings(policy)
    if connect:
        try:
            found = dict(try_store(policy))
            report.errors += _unsupported(policy, found)
        except Failure as failure:
            report.errors += failure.args
    overrides = _distinct_overrides(policy).items()
    report.findings = {
        "policy": policy.source,
        "default_plan": policy.default_plan,
        "customers": len(policy.customers),
        "attrs": _attributes(policy),
        "deny": list(policy.identity.deny_texts),
        "rules": len({rule for _, rule in policy.rules.patterns}),
        "optional_rules": [x.text for x, rule in policy.rules.patterns if rule.optional],
        "plans": [{"name": n, "limits": _bounded(limits)} for n, limits in policy.plans.items()],
        "overrides": [{"customers": ids, "limits": _bounded(limits)} for limits, ids in overrides],
        "limits": [
            {"name": name, "plan": plan, "limits": _bounded(named.on_plan(plan))}
            for name, named in policy.limits.items()
            for plan in (None, *named.by_plan)
        ],
        "store": {
            "url": policy.store.url.shown,
            "prefix": policy.store.prefix,
            "reach": _REACH.get(policy.store.url.kind, "the fleet"),
            "on_error": policy.store.on_error,
            "fallback_share": policy.store.fallback_share,
            "in_an_outage": _in_an_outage(policy.store),
            "found": found,
        },
    }
    _show_policy(report, report.findings)


def _in_an_outage(store: StoreSettings) -> str | None:
    """None for a store that has no server to lose."""
    if store.url.kind in _REACH:
        return None
    if store.on_error != "fallback":
        return f"every request is {'admitted' if store.on_error == 'allow' else 'answered 503'}"
    if store.fallback_share is None:
        return "the hosts divide each limit among themselves"
    return f"each host admits {spell_share(store.fallback_share)} of each limit"


def _bounded(limits: Limits) -> list[Facts]:
    """A limit's bound is lower where another beside it would refuse first."""
    described = []
    for limit in limits:
        span = limit.schedule.longest_period() if limit.schedule else limit.period
        others = [
            other.algorithm.most_within(other, span)
            for other in limits
            if other is not limit
            and (other.unit, other.per) == (limit.unit, limit.per)
            and not (other.shadow or _admits_beyond_its_count(other))
            and not (other.algorithm.holds_slots or limit.algorithm.holds_slots)
        ]
        own = limit.ceiling if limit.schedule else limit.most_in_one_period
        most = min([own, *others])
        is_unbounded = limit.schedule is not None and most == UNLIMITED
        described.append(limit_facts(limit, most_in_one_period=None if is_unbounded else most))
    return described


def _admits_beyond_its_count(limit: Limit) -> bool:
    """A quota of 0 is prepaid: it admits what has been granted."""
    return bool(limit.overage or limit.rollover or (limit.schedule and not limit.count))


def _attributes(policy: Policy) -> list[Facts]:
    """The attributes that customers have, without their values, which may be private."""
    having = Counter(name for each in policy.customers.values() for name in each.attrs or ())
    readers: dict[str, dict[str, None]] = {name: {} for name in having}
    for owner, limits in _owners_of_limits(policy):
        for limit in limits:
            for name in (limit.anchor, limit.per.partition("caller.")[2]):
                if name in readers:
                    readers[name][owner] = None
    return [{"name": x, "customers": having[x], "read_by": list(readers[x])} for x in readers]


def _unsupported(policy: Policy, found: Mapping[str, str]) -> Iterator[str]:
    if not (failure := found.get("script error")):
        return
    from ..stores.hotkv.native import needs_script

    for name in (*policy.plans, *policy.limits):
        if any(map(needs_script, policy.limits_named(name))):
            yield (
                f"{name!r} needs a script (for a quota, refund_on, refundable, concurrent, "
                f"max_wait, fair or a custom unit), but this server answered it with {failure}; "
                "remove that setting, or use a build that runs it"
            )


def _show_policy(report: Report, policy: Facts) -> None:
    sizes = (
        counted(len(policy["plans"]), "plan"),
        counted(len({each["name"] for each in policy["limits"]}), "named limit"),
        counted(policy["rules"], "route rule"),
        counted(policy["customers"], "customer"),
    )
    report.say(f"{policy['policy']} is valid: {', '.join(sizes)}")
    sections = {"plans": "Plan", "overrides": "Override", "limits": "Named limit"}
    for section, heading in sections.items():
        rows = (row for x in policy[section] for row in _owners_rows(x, policy["default_plan"]))
        report.table((heading, "Limit", "At most", "In any"), rows)
    report.ban_table(x for section in sections for each in policy[section] for x in each["limits"])
    report.table(
        ("Attribute", "Customers", "Read by"),
        ((x["name"], x["customers"], some_of(x["read_by"]) or "no limit") for x in policy["attrs"]),
    )
    store = policy["store"]
    facts = {
        "Optional rules": some_of(policy["optional_rules"]) or None,
        "Denied": some_of(policy["deny"], MOST_NETWORKS) or None,
        "Store": store["url"],
        "Shared by": store["reach"],
        "In an outage": store["in_an_outage"],
        **{name[:1].upper() + name[1:]: value for name, value in (store["found"] or {}).items()},
    }
    report.say()
    report.list_facts(facts)


def _owners_rows(owner: Facts, default_plan: str | None) -> Iterator[tuple[Cell, ...]]:
    label = owner.get("name") or some_of(owner["customers"])
    if owner.get("plan"):
        label += f" (on {owner['plan']})"
    elif "name" in owner and label == default_plan:
        label += " (default)"
    if not owner["limits"]:
        yield label, "unlimited", None, None
    for limit in owner["limits"]:
        most = limit["most_in_one_period"]
        if quota := limit["quota"]:
            span = f"{'billing' if quota['anchor'] else 'calendar'} {quota['period']}"
            most = "no bound" if most is None else most or "its top-ups"
        else:
            span = spell_period(round(limit["period"] * SECOND)) if limit["period"] else "moment"
        yield label, spell_limit(limit), most, span
        label = ""


def routes(
    report: Report,
    name: Annotated[str, Argument(metavar="MODULE:APP", help="As given to the server.")],
    folder: AppFolder = ".",
    is_factory: IsFactory = False,
    strict: Strict = False,
) -> None:
    """List an app's routes with their costs and limits, and where those came from."""
    # If a larger program calls the command, what it has marked so far is not the app's.
    unrelated_marks = [] if name.partition(":")[0] in sys.modules else alive(registry.unaccounted)
    app, report.is_strict = AppOptions(name, folder, is_factory).load(), strict
    if not (engines := engines_in(app)):
        raise Failure(
            f"no rate-limiting middleware was found in {name}; name the app that it wraps or was "
            "added to, and give --factory if this is a function that builds the app"
        )
    policy, app_map = engines[0].policy, read_routes(app)
    if app_map.table is None:
        raise Failure(
            f"{name} has no Starlette, FastAPI, Litestar, Flask, Quart or Django router, so its "
            "routes cannot be listed; route rules still apply, and 'explain' shows how"
        )
    report.errors += validation.setup_problems(app, app_map, policy)
    report.errors += validation.mark_problems(app_map, policy)
    report.errors += validation.rule_problems(app_map, policy)
    report.warnings += (x for x in placement_warnings(app) if x not in report.errors)
    report.warnings += django_order_warnings() if has_django_middleware(app) else []
    report.warnings += switch_warnings(policy)
    report.warnings += validation.unused_marks(app_map, ignoring=unrelated_marks)
    if len(engines) > 1:
        report.notes.append(f"the app has {len(engines)} limiters; this is the outermost")
    listed: dict[str, Facts] = {}
    for each in (served := list(validation.served(app_map, policy))):
        facts = _route_facts(each, policy)
        methods = listed.setdefault(repr(facts), {"methods": [], **facts})["methods"]
        if each.method not in methods:  # django-ninja lists a path once for each operation
            methods.append(each.method)
        where = f"{methods[0]} {each.template}"
        report.warnings += _route_warnings(where, each.template, each.route_policy, policy)
    # A rule for `/users/admin` shows on no row, although it applies within `/users/{name}`.
    index, shown = validation.RouteIndex(app_map), {each.rule for each in served}
    report.notes += (
        f"{rule.place} ({pattern.text}) applies to only some paths of {within.template}"
        for pattern, rule in policy.rules.patterns
        if rule not in shown and (within := next(index.matched_by(pattern), None))
    )
    found, deny = list(listed.values()), list(policy.identity.deny_texts)
    report.findings = {"app": name, "policy": policy.source, "routes": found, "deny": deny}
    report.say(f"{name} has {counted(len(found), 'route')}")
    rows = (row for route in found for row in _routes_rows(route))
    report.table(("Method", "Path", "Cost", "From", "Limits besides the caller's plan"), rows)
    report.ban_table(limit for route in found for limit in route["limits"])
    if deny:
        report.say()
        report.say(f"Denied on every route that is not exempt: {some_of(deny, MOST_NETWORKS)}")


def _route_facts(served: validation.Served, policy: Policy) -> Facts:
    route, rule = served.route_policy, served.rule
    limits = [
        limit_facts(limit, on_plan=plan, inline=limit.name not in policy.limits)
        | {"from": rule.place if rule and limit.name in rule.limits else "@limit"}
        for named in (() if route.exempt else route.limits)
        for plan in (None, *named.by_plan)
        for limit in named.on_plan(plan)
    ]
    return {
        "path": served.template,
        "endpoint": served.endpoint.label,
        "rule": rule and rule.place,
        "limit_by": route.deferred,
        **cost_facts(route, rule, served.endpoint),
        "plan": None if route.exempt else route.plan,
        "limits": limits,
    }


def _routes_rows(route: Facts) -> Iterator[tuple[Cell, ...]]:
    limits = [f"the plan {route['plan']} in its place ({route['rule']})"] if route["plan"] else []
    for limit in route["limits"]:
        name = "" if limit["inline"] else limit["name"]
        name += f" on {limit['on_plan']}" if limit["on_plan"] else ""
        limits.append(f"{name and name + ': '}{spell_limit(limit)} ({limit['from']})")
    if route["limit_by"] and not route["exempt"]:
        limits.append("charged once limit_by names the caller")
    cost = "exempt" if route["exempt"] else spell_costs(route["cost"])
    start = (",".join(route["methods"]), route["path"], cost, ", ".join(route["cost_from"]))
    for text in limits or [""]:
        yield *start, text
        start = ("", "", "", "")


# Warnings


def _policy_warnings(policy: Policy) -> Iterator[str]:
    yield from switch_warnings(policy)
    for pattern, rule in policy.rules.patterns:
        where, route = f"{rule.place} ({pattern.text})", route_policy_for(policy, rule, None)
        yield from _route_warnings(where, pattern.template, route, policy)
    for name, named in policy.limits.items():
        yield from _login_warnings(name, named.variants())
    for owner, limits in _owners_of_limits(policy):
        yield from (f"{owner} {warning}" for warning in lost_at_reboot(policy.store, limits))
    yield from _anchor_warnings(policy)


def _route_warnings(where: str, path: str, route: RoutePolicy, policy: Policy) -> Iterator[str]:
    named = [limit for each in route.limits for limit in each.variants()]
    imposed = policy.plans[route.plan] if route.plan else ()
    if not route.exempt:
        payers = [(f"the plan {route.plan!r}", imposed)] if route.plan else _payers(policy)
        for payer, limits in (*payers, *((f"the limit {x.name!r}", (x,)) for x in named)):
            for limit, amount in route.never_fitting(limits):
                yield (
                    f"{where}: a cost of {spell_costs({limit.unit: amount})} can never fit "
                    f"{payer} ({limit.rate}), which holds at most {limit.ceiling:,}; lower the "
                    "cost or raise the limit"
                )
        for unit in sorted(policy.custom_units & set(route.costs)):
            # Plans that limit their callers, but not in this unit.
            if unmetered := [
                repr(plan)
                for plan in ([route.plan] if route.plan else policy.plans)
                if policy.plans[plan]
                and all(x.unit != unit for x in policy.plans[plan] + route.route_limits(plan))
            ]:
                yield (
                    f"{where}: it spends {unit}, which {some_of(unmetered)} may do without limit; "
                    f"give each plan a limit with unit = {unit!r}"
                )
    yield from _login_warnings(path, (*imposed, *named))


def _login_warnings(name_or_path: str, limits: Iterable[Limit]) -> Iterator[str]:
    if not _LOGIN.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name_or_path)):
        return
    for limit in limits:
        if limit.algorithm.follows_calendar:
            if limit.count:
                yield (
                    f"{limit.name!r} seems to guard a login, but the quota {limit.rate} can admit "
                    f"{2 * limit.count:,} tries across a boundary; use a plain rate"
                )
        elif limit.bursts:
            yield (
                f"{limit.name!r} seems to guard a login, but {limit.rate} can admit "
                f"{limit.most_in_one_period:,} tries in one period; use a plain rate, with no "
                "burst or algorithm"
            )


def _anchor_warnings(policy: Policy) -> Iterator[str]:
    anchored = {x.anchor: x for _, limits in _owners_of_limits(policy) for x in limits if x.anchor}
    for who, customer in policy.customers.items() if anchored else ():
        for problem in anchor_problems(customer, anchored.values()):
            yield f"the customer {customer.id!r}: {problem}"
        plan = customer.plan or policy.identity.user_plan
        if plan is not None:
            limits = policy.overridden(plan, policy.overrides.get(who))
            for name in missing_anchors(customer, (x for x in limits if x.needs_anchor)):
                yield (
                    f"the customer {customer.id!r} has no {name!r} for a long quota to count from, "
                    "so they get 503 unless a hook gives it; add it to their attrs"
                )
    for limit in policy.plans.get(policy.default_plan or "", ()):
        if limit.needs_anchor:
            yield (
                f"callers known only by address have no caller.{limit.anchor} for {limit.rate} to "
                "count from, so they get 503; give them a default_plan without that quota"
            )


def _distinct_overrides(policy: Policy) -> dict[Limits, list[str]]:
    """Each override once, with the customers who have it."""
    customers: dict[Limits, list[str]] = {}
    for who, override in policy.overrides.items():
        customers.setdefault(override.limits, []).append(policy.customers[who].id)
    return customers


def _payers(policy: Policy) -> list[tuple[str, Limits]]:
    overrides = _distinct_overrides(policy).items()
    plans = [(f"the plan {name!r}", limits) for name, limits in policy.plans.items()]
    return plans + [(f"the override of {some_of(ids)}", limits) for limits, ids in overrides]


def _owners_of_limits(policy: Policy) -> list[tuple[str, Limits]]:
    named = [(f"the limit {name!r}", tuple(x.variants())) for name, x in policy.limits.items()]
    return _payers(policy) + named
