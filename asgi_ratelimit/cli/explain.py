"""`explain`: how the middleware would treat one request."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from ..admission.admit import ban_on
from ..admission.work import Work
from ..core.caller import AddressCaller, Caller, KeyCaller, UserCaller
from ..core.decision import Banned, explain_refusal
from ..core.step import Charge, Verdict
from ..core.units import NEVER, SECOND
from ..fleet.bans import is_denied
from ..http.exchange import Exchange
from ..identity.callers import Identity
from ..policy.limits import HEADER_NAME
from ..policy.model import Policy
from ..routing.route_policy import route_policy_for
from ..runtime.clock import Clock
from ..runtime.io import BLOCKING, run_blocking
from ..runtime.log import Log
from ..stores.opening import StoreOpener
from .arguments import (
    AppFolder,
    AppName,
    AsJson,
    IsFactory,
    PolicyPath,
    PrefixOverride,
    StoreOverride,
    check_plan,
    checked_address,
    import_app,
    load_policy,
)
from .callers import Attrs, OwnLimitTexts, check_anchors, missing_anchors, read_account
from .check import switch_warnings
from .connection import live_engine
from .dry_run import NO_MARKS, DryRun, origin_form, route_facts
from .log_formats import spell_time
from .output import (
    BAN_HEADINGS,
    Misuse,
    Remarks,
    ban_rules,
    conclude,
    limit_facts,
    print_facts,
    print_table,
    say,
    spell_costs,
    spell_limit,
    spell_seconds,
)

_UNKNOWN_KEY = (
    "the policy does not list this API key, so the key buys nothing; if the app's lookup or "
    "identify knows it, give their answer with --caller and --plan"
)


def explain(
    path: PolicyPath,
    method: Annotated[str, typer.Argument(metavar="METHOD", help="WS for a WebSocket.")],
    target: Annotated[str, typer.Argument(metavar="PATH", help="With any query string.")],
    headers: Annotated[
        list[str] | None,
        typer.Option("--header", "-H", metavar="'NAME: VALUE'", help="May be repeated."),
    ] = None,
    ip: Annotated[
        str, typer.Option("--ip", metavar="ADDRESS", help="The peer: the client, or a proxy.")
    ] = "203.0.113.1",
    user: Annotated[
        str | None, typer.Option("--user", metavar="ID", help="The authenticated user.")
    ] = None,
    caller: Annotated[
        str | None, typer.Option("--caller", metavar="ID", help="The id that a hook would give.")
    ] = None,
    plan: Annotated[
        str | None, typer.Option("--plan", metavar="PLAN", help="The plan that a hook would give.")
    ] = None,
    attrs: Attrs = None,
    limits: OwnLimitTexts = None,
    connect: Annotated[
        bool, typer.Option("--connect", help="Ask the store whether the request is banned.")
    ] = False,
    app: AppName = None,
    folder: AppFolder = ".",
    is_factory: IsFactory = False,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Show who a request is, its rule and its charges. It charges nobody."""
    target = origin_form(target).partition("#")[0]
    if not re.fullmatch(r"[A-Za-z-]+", method) or not target.startswith("/"):
        raise Misuse("expected a method and then a path that starts with '/', as in GET /items")
    address, lines = checked_address(ip), [_header(text) for text in headers or ()]
    policy = load_policy(path, store, prefix)
    check_plan(plan, policy)
    account = read_account(policy, attrs, limits) if attrs or limits else None
    dry_run = DryRun(policy, import_app(app, folder, is_factory) if app else None, account)
    dry_run.clock.time = now = Clock().epoch()
    exchange = dry_run.run(dry_run.admit(method, target, address, lines, user, caller, plan))
    request = exchange.request
    verdicts = exchange.admission.outcome.verdicts if exchange.admission else ()
    identity = dry_run.run(dry_run.identify(request))
    charged = tuple(each.charge.limit for each in verdicts)
    if attrs:
        check_anchors(identity.caller, charged)

    remarks = Remarks(warnings=switch_warnings(policy) + dry_run.warnings)
    remarks.notes += (
        f"the caller has no attribute {name!r}, so the period shown is the calendar's; if a hook "
        f"gives one, add --attr {name}=DATE"
        for name in missing_anchors(identity.caller, charged)
    )
    if request.api_key and not identity.key_digest:
        remarks.notes.append(_UNKNOWN_KEY)
    if app is None:
        remarks.notes.append(NO_MARKS)
    answer = {
        "method": request.method,
        "path": request.path,  # the query string may hold a key
        "address": request.ip,
        "caller": identity.name,
        "known_by": _known_by(identity.caller, by_option=caller is not None),
        "attrs": {name: str(value) for name, value in (identity.caller.attrs or {}).items()},
        **_route_facts(dry_run, exchange, identity),
        "allowed": exchange.reply is None,
        "result": _result(exchange),
        "banned": exchange.reply is not None and exchange.reply.decision().banned,
        "charges": [_charge_facts(each, identity, now) for each in verdicts],
        "store": policy.store.url.shown,
        "commands": _commands(policy, [each.charge for each in verdicts]),
    }
    if connect and (ban := _live_ban(policy, exchange)):
        answer |= _refused_by(ban)
    if answer["limit_by"] and caller is None:
        remarks.notes.append("limit_by names this route's caller; give it with --caller and --plan")
    conclude(answer, _show, remarks, as_json=as_json)


def _header(text: str) -> tuple[bytes, bytes]:
    name, colon, value = text.partition(":")
    if not colon or not HEADER_NAME.fullmatch(name.strip()):
        raise Misuse("--header: expected 'Name: value', in quotes")
    return name.strip().lower().encode(), value.strip().encode("utf-8", "surrogateescape")


def _charge_facts(verdict: Verdict, identity: Identity, now: int) -> dict[str, Any]:
    charge = verdict.charge
    is_quota = charge.limit.algorithm.follows_calendar
    return limit_facts(charge.limit) | {
        "who": identity.name if charge.who == identity.who else charge.who,
        "amount": charge.amount,
        "fits": verdict.wait != NEVER,
        "period_ends": spell_time(now + verdict.reset_after) if is_quota else None,
    }


def _known_by(caller: Caller, by_option: bool) -> str:
    kinds = {AddressCaller: "address", UserCaller: "authenticated user", KeyCaller: "API key"}
    return "--caller" if by_option else kinds.get(type(caller), "API key in [customers]")


def _route_facts(dry_run: DryRun, exchange: Exchange, identity: Identity) -> dict[str, Any]:
    request, policy = exchange.request, dry_run.policy
    match = dry_run.endpoint_of(request)
    rule, _ = exchange.gate.router.find_rule(request, policy, match) or (None, None)
    endpoint, _ = match or (None, None)
    facts = route_facts(route_policy_for(policy, rule, endpoint), rule, endpoint, policy)
    if exchange.admission is not None:  # with what any @cost function returned
        facts["cost"] = {unit: exchange.admission.demand.amounts[unit] for unit in facts["cost"]}
    plan = facts["plan"] or identity.plan
    override = None if facts["plan"] else policy.overrides.get(identity.who)
    return {
        "plan": plan,
        "override": override is not None and override.replaces(plan),
        "rule": rule and rule.place,
        "match": [pattern.text for pattern, owner in policy.rules.patterns if owner is rule],
        "endpoint": endpoint and endpoint.label,
        "limit_by": endpoint is not None and endpoint.deferred,
        **{name: facts[name] for name in ("exempt", "cost", "cost_from")},
    }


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


def _live_ban(policy: Policy, exchange: Exchange) -> Banned | None:
    with live_engine(policy) as engine:
        run_blocking(engine.start().bans.list.load(BLOCKING))
        if exchange.admission is None or is_denied(exchange.request, policy):
            return None
        work, admission = Work(engine, policy, exchange.request, None), exchange.admission
        return run_blocking(ban_on(BLOCKING, work, admission.identity, admission.demand))


def _refused_by(ban: Banned) -> dict[str, Any]:
    maker = f"by {ban.limit_name!r}" if ban.limit_name else "by hand"
    if ban.wait == NEVER:
        result = f"refused with 403: banned {maker}, with no end"
    else:
        result = f"refused with 429: banned {maker}, for another {spell_seconds(ban.wait / SECOND)}"
    return {"allowed": False, "result": result, "banned": True, "charges": [], "commands": []}


def _commands(policy: Policy, charges: Sequence[Charge]) -> list[list[str | int]]:
    """Building a store connects to nothing, and neither does asking it for its commands."""
    if policy.store.url.kind in ("default", "memory", "file") or not charges:
        return []
    store = StoreOpener(policy.store, Clock(), Log()).external()
    return [
        [x.decode() if isinstance(x, bytes) else x for x in command]
        for command in store.commands(charges)
    ]


def _show(answer: Mapping[str, Any]) -> None:
    cost = "exempt" if answer["exempt"] else spell_costs(answer["cost"])
    overridden = ", with the customer's override" if answer["override"] else ""
    print_facts(
        [
            ("Request", f"{answer['method']} {answer['path']} from {answer['address']}"),
            ("Caller", f"{answer['caller']} (by {answer['known_by']})"),
            ("Attrs", ", ".join(f"{name}={x}" for name, x in answer["attrs"].items()) or None),
            ("Plan", (answer["plan"] or "none") + overridden),
            (
                "Rule",
                f"{answer['rule']}: {', '.join(answer['match'])}" if answer["rule"] else "none",
            ),
            ("Endpoint", answer["endpoint"]),
            ("Cost", f"{cost} ({', '.join(answer['cost_from'])})"),
            ("Result", answer["result"]),
        ]
    )
    print_table(
        ("Name", "Limit", "Budget of", "Charge", "Period ends", ""),
        (
            (
                x["name"],
                spell_limit(x),
                x["who"],
                x["amount"],
                x["period_ends"] or "",
                "" if x["fits"] else "never fits",
            )
            for x in answer["charges"]
        ),
    )
    print_table(BAN_HEADINGS, ban_rules(answer["charges"]))
    if answer["charges"]:
        say("")
        say(f"Commands to {answer['store']}:{'' if answer['commands'] else ' none'}")
    for command in answer["commands"]:
        say("  " + shlex.join(map(str, command)))
