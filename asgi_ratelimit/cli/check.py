"""`check`: a policy's mistakes, what it can admit, and whether its store answers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import typer

from ..core.limit import UNLIMITED, Limit
from ..core.units import SECOND, spell_period
from ..policy.durability import lost_at_reboot
from ..policy.model import Limits, Policy, StoreSettings
from ..routing.discovery import AppMap
from ..routing.route_policy import RoutePolicy, route_policy_for
from ..routing.table import placement_warnings
from ..routing.validation import (
    RouteIndex,
    Served,
    mark_problems,
    rule_problems,
    served,
    unused_marks,
)
from .arguments import (
    AppFolder,
    AsJson,
    IsFactory,
    PolicyPath,
    PrefixOverride,
    StoreOverride,
    Strict,
    engines_in,
    import_app,
    load_policy,
    marks_before_importing,
    order_warnings,
    read_routes,
)
from .callers import anchor_problems, missing_anchors
from .connection import try_store
from .dry_run import route_facts
from .output import (
    BAN_HEADINGS,
    Cell,
    Failure,
    Remarks,
    ban_rules,
    conclude,
    counted,
    limit_facts,
    print_facts,
    print_table,
    say,
    spell_costs,
    spell_denied,
    spell_limit,
    spell_share,
)

_REACH = {
    "default": "this app on this host, until it reboots",
    "memory": "one process",
    "file": "this host, until it reboots",
    "sqlite": "this host",
}


def check(
    path: PolicyPath,
    connect: Annotated[
        bool, typer.Option("--connect", help="Try the store, and say what it supports.")
    ] = False,
    strict: Strict = False,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Find every mistake in a policy, and show the most that each plan can admit."""
    policy = load_policy(path, store, prefix)
    remarks = Remarks(warnings=policy_warnings(policy))
    found = None
    if connect:
        try:
            found = dict(try_store(policy))
            remarks.errors += _unsupported(policy, found)
        except Failure as failure:
            remarks.errors += failure.args
    answer = {
        "policy": policy.source,
        "default_plan": policy.default_plan,
        "customers": len(policy.customers),
        "attrs": _attributes(policy),
        "deny": list(policy.identity.deny_texts),
        "rules": len({rule for _, rule in policy.rules.patterns}),
        "optional_rules": [x.text for x, rule in policy.rules.patterns if rule.optional],
        "plans": [{"name": n, "limits": _bounded(limits)} for n, limits in policy.plans.items()],
        "overrides": [
            {"customers": ids, "limits": _bounded(limits)}
            for ids, limits in distinct_overrides(policy)
        ],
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
    conclude(answer, _show, remarks, as_json=as_json, strict=strict)


def _in_an_outage(store: StoreSettings) -> str | None:
    """None for a store that has no server to lose."""
    if store.url.kind in _REACH:
        return None
    if store.on_error != "fallback":
        return f"every request is {'admitted' if store.on_error == 'allow' else 'answered 503'}"
    if store.fallback_share is None:
        return "the hosts divide each limit among themselves"
    return f"each host admits {spell_share(store.fallback_share)} of each limit"


def _bounded(limits: Limits) -> list[dict[str, Any]]:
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
        described.append(
            limit_facts(limit) | {"most_in_one_period": None if is_unbounded else most}
        )
    return described


def _admits_beyond_its_count(limit: Limit) -> bool:
    """A quota of 0 is prepaid: it admits what has been granted."""
    return bool(limit.overage or limit.rollover or (limit.schedule and not limit.count))


def _attributes(policy: Policy) -> list[dict[str, Any]]:
    """The attributes that customers have, without their values, which may be private."""
    having = Counter(name for each in policy.customers.values() for name in each.attrs or ())
    readers: dict[str, dict[str, None]] = {name: {} for name in having}
    for owner, limits in owners_of_limits(policy):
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


def _show(answer: Mapping[str, Any]) -> None:
    sizes = (
        counted(len(answer["plans"]), "plan"),
        counted(len({each["name"] for each in answer["limits"]}), "named limit"),
        counted(answer["rules"], "route rule"),
        counted(answer["customers"], "customer"),
    )
    say(f"{answer['policy']} is valid: {', '.join(sizes)}")
    for heading, section in (
        ("Plan", "plans"),
        ("Override", "overrides"),
        ("Named limit", "limits"),
    ):
        rows = [row for each in answer[section] for row in _rows(each, answer["default_plan"])]
        print_table((heading, "Limit", "At most", "In any"), rows)
    owners = (*answer["plans"], *answer["overrides"], *answer["limits"])
    print_table(BAN_HEADINGS, ban_rules(limit for each in owners for limit in each["limits"]))
    print_table(
        ("Attribute", "Customers", "Read by"),
        ((x["name"], x["customers"], some_of(x["read_by"]) or "no limit") for x in answer["attrs"]),
    )
    store = answer["store"]
    say("")
    found = ((name[:1].upper() + name[1:], value) for name, value in (store["found"] or {}).items())
    facts = [
        ("Optional rules", some_of(answer["optional_rules"]) or None),
        ("Denied", spell_denied(answer["deny"]) or None),
        ("Store", store["url"]),
        ("Shared by", store["reach"]),
        ("In an outage", store["in_an_outage"]),
    ]
    print_facts([*facts, *found])


def _rows(owner: Mapping[str, Any], default_plan: str | None) -> Iterator[tuple[Cell, ...]]:
    label = owner.get("name") or some_of(owner["customers"])
    if owner.get("plan"):
        label += f" (on {owner['plan']})"
    elif "name" in owner and label == default_plan:
        label += " (default)"
    if not owner["limits"]:
        yield label, "unlimited", None, None
    for limit in owner["limits"]:
        most = limit["most_in_one_period"]
        if limit["quota"] and not most:
            most = "no bound" if most is None else "its top-ups"
        yield label, spell_limit(limit), most, _span(limit)
        label = ""


def _span(limit: Mapping[str, Any]) -> str:
    if quota := limit["quota"]:
        return f"{'billing' if quota['anchor'] else 'calendar'} {quota['period']}"
    return spell_period(round(limit["period"] * SECOND)) if limit["period"] else "moment"


def routes(
    name: Annotated[str, typer.Argument(metavar="MODULE:APP", help="As given to the server.")],
    folder: AppFolder = ".",
    is_factory: IsFactory = False,
    strict: Strict = False,
    as_json: AsJson = False,
) -> None:
    """List an app's routes with their costs and limits, and where those came from."""
    unrelated_marks = marks_before_importing(name)
    app = import_app(name, folder, is_factory)
    engines = engines_in(app)
    if not engines:
        raise Failure(
            f"no rate-limiting middleware was found in {name}; name the app that it wraps or was "
            "added to, and give --factory if this is a function that builds the app"
        )
    outermost, *_ = engines
    policy = outermost.policy
    app_map = read_routes(app)
    if app_map.table is None:
        raise Failure(
            f"{name} has no Starlette, FastAPI, Litestar, Flask, Quart or Django router, so its "
            "routes cannot be listed; route rules still apply, and 'explain' shows how"
        )
    remarks = Remarks(
        errors=mark_problems(app_map, policy) + rule_problems(app_map, policy),
        warnings=placement_warnings(app) + order_warnings(app) + switch_warnings(policy),
    )
    remarks.warnings += unused_marks(app_map, ignoring=unrelated_marks)
    if len(engines) > 1:
        remarks.notes.append(f"the app has {len(engines)} limiters; this is the outermost")
    remarks.notes += _partial_rules(app_map, policy)
    listed: dict[str, dict[str, Any]] = {}
    for each in served(app_map, policy):
        facts = _facts(each, policy)
        methods = listed.setdefault(repr(facts), {"methods": [], **facts})["methods"]
        if each.method not in methods:  # django-ninja lists a path once for each operation
            methods.append(each.method)
        where = f"{methods[0]} {each.template}"
        remarks.warnings += costs_that_never_fit(where, each.route_policy, policy)
        remarks.warnings += unmetered_plans(where, each.route_policy, policy)
        if is_login(each.template):
            remarks.warnings += bursting_logins(guards_of(each.route_policy, policy))
    answer = {"app": name, "policy": policy.source, "routes": list(listed.values())}
    answer |= {"deny": list(policy.identity.deny_texts)}
    conclude(answer, _show_of_routes, remarks, as_json=as_json, strict=strict)


def _facts(each: Served, policy: Policy) -> dict[str, Any]:
    return {
        "path": each.template,
        "endpoint": each.endpoint.label,
        "rule": each.rule and each.rule.place,
        "limit_by": each.route_policy.deferred,
        **route_facts(each.route_policy, each.rule, each.endpoint, policy),
    }


def _partial_rules(app_map: AppMap, policy: Policy) -> Iterator[str]:
    """A rule for `/users/admin` shows on no row, although it applies within `/users/{name}`."""
    index = RouteIndex(app_map)
    shown = {each.rule for each in served(app_map, policy)}
    for pattern, rule in policy.rules.patterns:
        if rule not in shown and (within := next(index.matched_by(pattern), None)):
            yield f"{rule.place} ({pattern.text}) applies to only some paths of {within.template}"


def _show_of_routes(answer: Mapping[str, Any]) -> None:
    say(f"{answer['app']} has {counted(len(answer['routes']), 'route')}")
    rows = [row for route in answer["routes"] for row in _rows_of_routes(route)]
    print_table(("Method", "Path", "Cost", "From", "Limits besides the caller's plan"), rows)
    print_table(BAN_HEADINGS, ban_rules(x for each in answer["routes"] for x in each["limits"]))
    if answer["deny"]:
        say("")
        say(f"Denied on every route that is not exempt: {spell_denied(answer['deny'])}")


def _rows_of_routes(route: Mapping[str, Any]) -> Iterator[tuple[Cell, ...]]:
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


_LOGIN = re.compile(
    r"(?<![a-z])(log[-_ ]?[io]ns?|sign[-_ ]?ins?|auth|authenticate|passwords?|passwd|otp|totp"
    r"|[2m]fa)(?![a-z])",
    re.IGNORECASE,
)
_MOST_NAMED = 3


def policy_warnings(policy: Policy) -> list[str]:
    warnings = switch_warnings(policy)
    logins = [
        x for name, named in policy.limits.items() if is_login(name) for x in named.variants()
    ]
    for pattern, rule in policy.rules.patterns:
        route_policy = route_policy_for(policy, rule, None)
        where = f"{rule.place} ({pattern.text})"
        warnings += costs_that_never_fit(where, route_policy, policy)
        warnings += unmetered_plans(where, route_policy, policy)
        if is_login(pattern.template):
            logins += guards_of(route_policy, policy)
    return [
        *warnings,
        *bursting_logins(logins),
        *_forgotten_limits(policy),
        *_unusable_anchors(policy),
    ]


def switch_warnings(policy: Policy) -> list[str]:
    if not policy.enabled:
        return ["enabled is false, so nothing is limited"]
    return ["shadow is true, so nothing is refused"] if policy.shadow else []


def is_login(text: str) -> bool:
    return bool(_LOGIN.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)))


def guards_of(route_policy: RoutePolicy, policy: Policy) -> list[Limit]:
    """The limits that were put on this route in particular."""
    own_plan = policy.plans[route_policy.plan] if route_policy.plan else ()
    return [*own_plan, *(limit for named in route_policy.limits for limit in named.variants())]


def bursting_logins(limits: Iterable[Limit]) -> Iterator[str]:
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


def costs_that_never_fit(where: str, route_policy: RoutePolicy, policy: Policy) -> Iterator[str]:
    if route_policy.exempt:
        return
    if route_policy.plan:
        payers = [(f"the plan {route_policy.plan!r}", policy.plans[route_policy.plan])]
    else:
        payers = list(_plans_and_overrides(policy))
    payers += [
        (f"the limit {limit.name!r}", (limit,))
        for named in route_policy.limits
        for limit in named.variants()
    ]
    for payer, limits in payers:
        for limit, amount in route_policy.never_fitting(limits):
            yield (
                f"{where}: a cost of {spell_costs({limit.unit: amount})} can never fit "
                f"{payer} ({limit.rate}), which holds at most {limit.ceiling:,}; lower the "
                "cost or raise the limit"
            )


def unmetered_plans(where: str, route_policy: RoutePolicy, policy: Policy) -> Iterator[str]:
    """Plans that limit their callers, but not in a unit that this route spends."""
    for unit in sorted(policy.custom_units & set(route_policy.costs)):
        plans = [
            repr(plan)
            for plan in ([route_policy.plan] if route_policy.plan else policy.plans)
            if policy.plans[plan]
            and all(x.unit != unit for x in policy.plans[plan] + route_policy.route_limits(plan))
        ]
        if plans and not route_policy.exempt:
            yield (
                f"{where}: it spends {unit}, which {some_of(plans)} may do without limit; give "
                f"each plan a limit with unit = {unit!r}"
            )


def distinct_overrides(policy: Policy) -> list[tuple[list[str], Limits]]:
    """Each override once, with the customers who have it."""
    customers: dict[Limits, list[str]] = {}
    for who, override in policy.overrides.items():
        customers.setdefault(override.limits, []).append(policy.customers[who].id)
    return [(ids, limits) for limits, ids in customers.items()]


def some_of(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _plans_and_overrides(policy: Policy) -> Iterator[tuple[str, Limits]]:
    for name, limits in policy.plans.items():
        yield f"the plan {name!r}", limits
    for customers, limits in distinct_overrides(policy):
        yield f"the override of {some_of(customers)}", limits


def owners_of_limits(policy: Policy) -> Iterator[tuple[str, Limits]]:
    yield from _plans_and_overrides(policy)
    for name, named in policy.limits.items():
        yield f"the limit {name!r}", tuple(named.variants())


def _forgotten_limits(policy: Policy) -> Iterator[str]:
    for owner, limits in owners_of_limits(policy):
        for warning in lost_at_reboot(policy.store, limits):
            yield f"{owner} {warning}"


def _unusable_anchors(policy: Policy) -> Iterator[str]:
    anchored = {x.anchor: x for _, limits in owners_of_limits(policy) for x in limits if x.anchor}
    for who, customer in policy.customers.items() if anchored else ():
        for problem in anchor_problems(customer, tuple(anchored.values())):
            yield f"the customer {customer.id!r}: {problem}"
        plan = customer.plan or policy.identity.user_plan
        if plan is not None:
            limits = policy.overridden(plan, policy.overrides.get(who))
            for name in missing_anchors(customer, tuple(x for x in limits if x.needs_anchor)):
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
