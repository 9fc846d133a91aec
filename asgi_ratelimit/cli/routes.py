"""`routes`: what each route of an app costs, and the rules and marks that cannot take effect."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from ..policy.model import Policy
from ..routing.discovery import AppMap
from ..routing.table import placement_warnings
from ..routing.validation import (
    RouteIndex,
    Served,
    mark_problems,
    rule_problems,
    served,
    unused_marks,
)
from .advice import (
    bursting_logins,
    costs_that_never_fit,
    guards_of,
    is_login,
    switch_warnings,
    unmetered_plans,
)
from .arguments import (
    AppFolder,
    AsJson,
    IsFactory,
    Strict,
    engines_in,
    import_app,
    marks_before_importing,
    order_warnings,
    read_routes,
)
from .dry_run import route_facts
from .output import (
    BAN_HEADINGS,
    Cell,
    Failure,
    Remarks,
    ban_rules,
    conclude,
    counted,
    print_table,
    say,
    spell_costs,
    spell_denied,
    spell_limit,
)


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
    conclude(answer, _show, remarks, as_json=as_json, strict=strict)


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


def _show(answer: Mapping[str, Any]) -> None:
    say(f"{answer['app']} has {counted(len(answer['routes']), 'route')}")
    rows = [row for route in answer["routes"] for row in _rows(route)]
    print_table(("Method", "Path", "Cost", "From", "Limits besides the caller's plan"), rows)
    print_table(BAN_HEADINGS, ban_rules(x for each in answer["routes"] for x in each["limits"]))
    if answer["deny"]:
        say("")
        say(f"Denied on every route that is not exempt: {spell_denied(answer['deny'])}")


def _rows(route: Mapping[str, Any]) -> Iterator[tuple[Cell, ...]]:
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
