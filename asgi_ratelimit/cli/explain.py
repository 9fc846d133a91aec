"""`explain`: how the middleware would treat one request."""

import re
import shlex
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from ..admission.admit import ban_on
from ..admission.work import Work
from ..core.caller import AddressCaller, KeyCaller, UserCaller
from ..core.decision import explain_refusal
from ..core.step import Charge
from ..core.units import COST, NEVER, SECOND
from ..fleet.bans import is_denied
from ..http.exchange import Exchange
from ..identity.callers import Identity
from ..policy.model import Policy
from ..policy.routes import Rule
from ..policy.schema import HEADER_NAME
from ..routing.route_policy import RoutePolicy, route_policy_for
from ..routing.views import Endpoint
from ..runtime.clock import Clock
from ..runtime.io import BLOCKING, run_blocking
from ..runtime.log import Log
from ..stores.opening import StoreOpener
from .arguments import AppOptions, PolicyOptions, checked_address
from .callers import HookOptions, check_anchors, missing_anchors
from .connection import live_engine
from .dry_run import NO_MARKS, DryRun, origin_form
from .output import (
    Facts,
    Misuse,
    Report,
    limit_facts,
    spell_costs,
    spell_limit,
    spell_seconds,
    spell_time,
    switch_warnings,
)

_KNOWN_BY = {AddressCaller: "address", UserCaller: "authenticated user", KeyCaller: "API key"}


def explain(
    report: Report,
    file: PolicyOptions,
    hook_options: HookOptions,
    app: AppOptions,
    method: Annotated[str, Argument(metavar="METHOD", help="WS for a WebSocket.")],
    target: Annotated[str, Argument(metavar="PATH", help="With any query string.")],
    headers: Annotated[
        list[str] | None, Option("--header", "-H", metavar="'NAME: VALUE'", help="May be repeated.")
    ] = None,
    ip: Annotated[
        str, Option(metavar="ADDRESS", help="The peer: the client, or a proxy.")
    ] = "203.0.113.1",
    user: Annotated[str | None, Option(metavar="ID", help="The authenticated user.")] = None,
    caller: Annotated[
        str | None, Option(metavar="ID", help="The id that a hook would give.")
    ] = None,
    connect: Annotated[
        bool, Option("--connect", help="Ask the store whether the request is banned.")
    ] = False,
) -> None:
    """Show who a request is, its rule and its charges. It charges nobody."""
    target = origin_form(target).partition("#")[0]
    if not re.fullmatch(r"[A-Za-z-]+", method) or not target.startswith("/"):
        raise Misuse("expected a method and then a path that starts with '/', as in GET /items")
    address, lines = checked_address(ip), [_header(text) for text in headers or ()]
    policy = file.load()
    hooks_answer = (
        hook_options.read(policy, caller or "") if caller or hook_options != HookOptions() else None
    )
    dry_run = DryRun(policy, app.load())
    dry_run.clock.time = now = Clock().epoch()
    exchange = dry_run.run(dry_run.admit(method, target, address, lines, user, hooks_answer))
    request = exchange.request
    verdicts = exchange.admission.outcome.verdicts if exchange.admission else ()
    identity = dry_run.run(dry_run.identify(request))
    charged = [each.charge.limit for each in verdicts]
    if hook_options.attr:
        check_anchors(identity.caller, charged)
    charges = [
        limit_facts(
            limit,
            who=identity.name if x.charge.who == identity.who else x.charge.who,
            amount=x.charge.amount,
            fits=x.wait != NEVER,
            period_ends=spell_time(now + x.reset_after) if limit.schedule else None,
        )
        for limit, x in zip(charged, verdicts, strict=True)
    ]
    known_by = _KNOWN_BY.get(type(identity.caller), "API key in [customers]")
    report.findings = {
        "method": request.method,
        "path": request.path,  # the query string may hold a key
        "address": request.ip,
        "caller": identity.name,
        "known_by": "--caller" if caller else known_by,
        "attrs": {name: str(value) for name, value in (identity.caller.attrs or {}).items()},
        **_route_facts(dry_run, exchange, identity),
        "allowed": exchange.reply is None,
        "result": _result(exchange),
        "banned": exchange.reply is not None and exchange.reply.decision().banned,
        "charges": charges,
        "store": policy.store.url.shown,
        "commands": _commands(policy, [each.charge for each in verdicts]),
    }
    if connect and (ban := _live_ban(policy, exchange)):
        report.findings.update(allowed=False, result=ban, banned=True, charges=[], commands=[])
    _show(report, report.findings)

    report.warnings += switch_warnings(policy) + dry_run.warnings
    report.notes += (
        f"the caller has no attribute {name!r}, so the period shown is the calendar's; if a hook "
        f"gives one, add --attr {name}=DATE"
        for name in missing_anchors(identity.caller, charged)
    )
    if request.api_key and not identity.key_digest:
        report.notes.append(
            "the policy does not list this API key, so the key buys nothing; if the app's lookup "
            "or identify knows it, give their answer with --caller and --plan"
        )
    if app.app is None:
        report.notes.append(NO_MARKS)
    if report.findings["limit_by"] and not caller:
        report.notes.append("limit_by names this route's caller; give it with --caller and --plan")


def _header(text: str) -> tuple[bytes, bytes]:
    name, colon, value = text.partition(":")
    if not colon or not HEADER_NAME.fullmatch(name.strip()):
        raise Misuse("--header: expected 'Name: value', in quotes")
    return name.strip().lower().encode(), value.strip().encode("utf-8", "surrogateescape")


def _route_facts(dry_run: DryRun, exchange: Exchange, identity: Identity) -> Facts:
    request, policy = exchange.request, dry_run.policy
    match = dry_run.endpoint_of(request)
    rule, _ = exchange.gate.router.find_rule(request, policy, match) or (None, None)
    endpoint, _ = match or (None, None)
    route = route_policy_for(policy, rule, endpoint)
    cost = cost_facts(route, rule, endpoint)
    if exchange.admission is not None:  # with what any @cost function returned
        cost["cost"] = {unit: exchange.admission.demand.amounts[unit] for unit in cost["cost"]}
    imposed = None if route.exempt else route.plan
    override = None if imposed else policy.overrides.get(identity.who)
    return {
        "plan": imposed or identity.plan,
        "override": override is not None and override.replaces(identity.plan),
        "rule": rule and rule.place,
        "match": [pattern.text for pattern, owner in policy.rules.patterns if owner is rule],
        "endpoint": endpoint and endpoint.label,
        "limit_by": endpoint is not None and endpoint.deferred,
        **cost,
    }


def cost_facts(route: RoutePolicy, rule: Rule | None, endpoint: Endpoint | None) -> Facts:
    """What a route costs, and which rule or mark says so. None stands for a @cost function."""
    if route.exempt:
        source = rule.place if rule and rule.exempt else "@exempt"
        return {"exempt": True, "cost": {}, "cost_from": [source]}
    marked = endpoint.marks.costs if endpoint else {}
    sources = [
        rule.place if rule and unit in rule.cost else "@cost" if unit in marked else "@exempt"
        for unit in route.costs
    ]
    cost = {unit: n if isinstance(n, int) else None for unit, n in {COST: 1, **route.costs}.items()}
    return {"exempt": False, "cost": cost, "cost_from": list(dict.fromkeys(sources)) or ["default"]}


def _result(exchange: Exchange) -> str:
    if exchange.reply is not None and exchange.reply.decision().banned:
        return "refused with 403: the address is in identity.deny"
    if exchange.reply is not None:
        return f"refused with {exchange.reply.status}. {explain_refusal(exchange.reply.decision())}"
    if exchange.admission is not None and exchange.admission.outcome.verdicts:
        return "admitted while each budget below has room"
    if not exchange.identities.policy.enabled:
        return "not limited: the limiter is switched off"
    if exchange.admission is not None:
        return "not limited: no limit applies"
    if exchange.request.is_allow_listed():
        return "not limited: the address is in identity.allow"
    is_preflight = exchange.request.method == "OPTIONS" and "origin" in exchange.request.headers
    return f"not limited: {'a CORS preflight' if is_preflight else 'the route is exempt'}"


def _live_ban(policy: Policy, exchange: Exchange) -> str | None:
    """The request's result, if it would meet a ban."""
    with live_engine(policy) as engine:
        run_blocking(engine.start().bans.list.load(BLOCKING))
        if exchange.admission is None or is_denied(exchange.request, policy):
            return None
        work, admission = Work(engine, policy, exchange.request, None), exchange.admission
        ban = run_blocking(ban_on(BLOCKING, work, admission.identity, admission.demand))
    if ban is None:
        return None
    maker = f"by {ban.limit_name!r}" if ban.limit_name else "by hand"
    if ban.wait == NEVER:
        return f"refused with 403: banned {maker}, with no end"
    return f"refused with 429: banned {maker}, for another {spell_seconds(ban.wait / SECOND)}"


def _commands(policy: Policy, charges: Sequence[Charge]) -> list[list[str | int]]:
    """Building a store connects to nothing, and neither does asking it for its commands."""
    if policy.store.url.kind in ("default", "memory", "file") or not charges:
        return []
    commands = StoreOpener(policy.store, Clock(), Log()).external().commands(charges)
    return [[x.decode() if isinstance(x, bytes) else x for x in each] for each in commands]


def _show(report: Report, found: Facts) -> None:
    cost = "exempt" if found["exempt"] else spell_costs(found["cost"])
    overridden = ", with the customer's override" if found["override"] else ""
    facts = {
        "Request": f"{found['method']} {found['path']} from {found['address']}",
        "Caller": f"{found['caller']} (by {found['known_by']})",
        "Attrs": ", ".join(f"{name}={x}" for name, x in found["attrs"].items()) or None,
        "Plan": (found["plan"] or "none") + overridden,
        "Rule": f"{found['rule']}: {', '.join(found['match'])}" if found["rule"] else "none",
        "Endpoint": found["endpoint"],
        "Cost": f"{cost} ({', '.join(found['cost_from'])})",
        "Result": found["result"],
    }
    report.list_facts(facts)
    rows = []
    for x in found["charges"]:
        fit = "" if x["fits"] else "never fits"
        rows.append((x["name"], spell_limit(x), x["who"], x["amount"], x["period_ends"] or "", fit))
    report.table(("Name", "Limit", "Budget of", "Charge", "Period ends", ""), rows)
    report.ban_table(found["charges"])
    if found["charges"]:
        report.say()
        report.say(f"Commands to {found['store']}:{'' if found['commands'] else ' none'}")
    for command in found["commands"]:
        report.say("  " + shlex.join(map(str, command)))
