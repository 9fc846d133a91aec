"""The small commands on a live store: peek, stats and invalidate."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Annotated, Any

import typer

from ..admission.engine import Engine
from ..calls import controls as resets
from ..calls.accounts import listed_keys, peek_at, peek_at_all
from ..calls.budgets import Budgets
from ..calls.controls import forget, pause_owners
from ..core.caller import EVERYONE
from ..core.decision import details_of, usage_of
from ..core.errors import ConfigError
from ..core.limit import PER_ALL, PER_CALLER, Limit
from ..core.step import Placeholder, Verdict
from ..core.units import NEVER, SECOND
from ..identity.callers import Identity
from ..policy.model import Limits, Policy
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from .arguments import (
    AppFolder,
    AsJson,
    Name,
    PolicyPath,
    PrefixOverride,
    StoreOverride,
    check_limit_name,
    check_plan,
    load_for_name,
    load_policy,
)
from .callers import (
    Address,
    Attrs,
    ByApiKey,
    HookPlan,
    Key,
    LimiterName,
    Owner,
    OwnLimitTexts,
    PolicyAndKey,
    User,
    VariantPlan,
    as_payer,
    check_anchors,
    missing_anchors,
    only_key,
    read_account,
    read_caller,
    read_source,
)
from .check import some_of, switch_warnings
from .connection import NO_ANSWER, live_engine
from .incidents import ban_warnings
from .output import (
    BAR_WIDTH,
    Cell,
    Failure,
    Misuse,
    Remarks,
    conclude,
    limit_facts,
    print_table,
    say,
    spell_limit,
    spell_seconds,
)


def peek(
    path: PolicyPath,
    name: Name,
    key: Key = None,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    plan: VariantPlan = None,
    attrs: Attrs = None,
    own_limits: OwnLimitTexts = None,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Show what a caller has left. Charges nothing."""
    policy = load_for_name(path, store, prefix, name)
    account = read_account(policy, attrs, own_limits)
    named = read_caller(policy, key, ip, user, by_api_key, account, is_literal=True)
    owner = as_payer(named, policy, name)
    with live_engine(policy) as engine:
        budgets = owner.budgets(engine, name, plan)
        applicable = budgets.checklist
        check_anchors(budgets.identity.caller, applicable.limits)
        remarks = Remarks(warnings=[*switch_warnings(policy), *owner.mismatches(applicable.limits)])
        limits = [_look(engine, budgets, limit, remarks) for limit in applicable.limits]
    if plan is None and name in policy.limits and policy.limits[name].by_plan:
        remarks.notes.append(
            f"{name!r} varies by plan, and this is for {applicable.plan!r}; "
            "for another, give --plan"
        )
    answer = {"name": name, "caller": owner.label, "plan": applicable.plan, "limits": limits}
    conclude(answer, _show_peek, remarks, as_json=as_json)


def stats(
    path: PolicyPath,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A plan or named limit; all by default.")
    ] = None,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Show how many requests each limit has allowed and denied."""
    policy = load_for_name(path, store, prefix, name)
    limits = []
    with live_engine(policy) as engine:
        for each in (*policy.plans, *policy.limits) if name is None else (name,):
            totals = run_blocking(engine.start().stats.read(BLOCKING, policy, each, insist=True))
            limits += [
                limit_facts(limit)
                | {"allowed": its.allowed, "denied": its.denied, "keys": its.keys}
                for limit, its in zip(policy.limits_named(each), totals, strict=True)
            ]
    answer = {"store": policy.store.url.shown, "prefix": policy.store.prefix, "limits": limits}
    conclude(answer, _show_stats, Remarks(warnings=switch_warnings(policy)), as_json=as_json)


def _look(engine: Engine, budgets: Budgets, limit: Limit, remarks: Remarks) -> dict[str, Any]:
    facts = limit_facts(limit) | dict.fromkeys(("remaining", "retry_after", "reset_after"))
    facts["limit"] = limit.capacity
    if limit.per == PER_ALL:  # whatever the KEY, show the budget that everyone shares
        budgets = replace(budgets, values=None)
    try:
        decision = run_blocking(peek_at(BLOCKING, budgets, (limit,)))
    except ConfigError as error:  # a native HotKV limit: the others can still be shown
        remarks.errors += error.args
        return facts
    if decision.degraded:
        raise StoreError(NO_ANSWER)
    # The verdict, since a decision on a shadow limit hides the wait.
    [verdict] = details_of(decision).verdicts
    return facts | {
        "limit": verdict.size,
        "remaining": verdict.remaining,
        "retry_after": None if verdict.wait == NEVER else verdict.wait / SECOND,
        "reset_after": None if limit.algorithm.holds_slots else verdict.reset_after / SECOND,
    }


def _show_peek(answer: Mapping[str, Any]) -> None:
    say(f"{answer['name']} for {answer['caller']}{'' if answer['limits'] else ' is unlimited'}")
    print_table(
        ("Limit", "Left", "Of", "Next request", "Full"),
        (
            (
                spell_limit(limit),
                limit["remaining"],
                limit["limit"],
                "never" if not limit["limit"] else _when(limit["retry_after"]),
                # A quota's `reset_after` is its period's end, even if it is full already.
                _when(0 if limit["quota"] and _is_full(limit) else limit["reset_after"]),
            )
            for limit in answer["limits"]
        ),
    )


def _is_full(limit: Mapping[str, Any]) -> bool:
    return bool(limit["remaining"] == limit["limit"])


def _when(seconds: float | None) -> Cell:
    if seconds is None:
        return None
    return f"in {spell_seconds(seconds)}" if seconds else "now"


def _show_stats(answer: Mapping[str, Any]) -> None:
    nothing = "" if answer["limits"] else ": none, since an unlimited plan counts nothing"
    say(f"Totals under the prefix {answer['prefix']}{nothing}")
    print_table(
        ("Name", "Limit", "Allowed", "Denied", "Keys"),
        (
            (x["name"], spell_limit(x), x["allowed"], x["denied"], x["keys"])
            for x in answer["limits"]
        ),
    )


def invalidate(
    path: PolicyPath,
    key: Annotated[
        str | None,
        typer.Argument(metavar="[KEY]", help="A caller's id, not an API key. Everyone by default."),
    ] = None,
    user: User = None,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Drop what the app's lookup has cached for a caller, or for all, in every worker."""
    policy = load_policy(path, store, prefix)
    if key is not None and user is not None:
        raise Misuse("give KEY or --user ID, not both")
    owner, remarks = None, Remarks()
    if key is not None or user is not None:
        owner = as_payer(read_caller(policy, key, None, user, False), policy, None)
        remarks.warnings += owner.mismatches(())
        remarks.notes += owner.notes()
    with live_engine(policy) as engine:
        if not run_blocking(resets.invalidate(BLOCKING, engine, owner.key if owner else None)):
            raise StoreError(
                "it did not take the invalidation; check that it accepts writes and runs scripts"
            )
    conclude({"caller": owner and owner.label}, _show_invalidate, remarks, as_json=as_json)


def _show_invalidate(answer: Mapping[str, Any]) -> None:
    say(f"Invalidated {answer['caller'] or 'every caller'}; all workers follow within 2 s")


_OF_A_QUOTA = ("reserved", "credit", "overage")


def usage(
    words: PolicyAndKey = None,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    plan: HookPlan = None,
    attrs: Attrs = None,
    limits: OwnLimitTexts = None,
    app: LimiterName = None,
    folder: AppFolder = ".",
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Show how much of each of their limits a caller has used. Charges nothing."""
    source, rest = read_source(words, app, folder, store, prefix)
    policy = source.policy
    check_plan(plan, policy)
    account = read_account(policy, attrs, limits)
    named = read_caller(policy, only_key(rest), ip, user, by_api_key, account)
    with source.reach(named, None) as (engine, owner):
        identity = owner.identity(engine, plan)
        verdicts, of_keys = _look_of_usage(engine, identity), _of_each_key(engine, identity)
        banned = ban_warnings(engine, owner)
        unseen = [
            f"{name} ({limit.rate})"
            for name in filter(None, (identity.plan, *policy.limits))
            for limit in policy.limits_named(name, with_overrides=False)
            if not engine.start().backend.can_peek(limit)
        ]
    if of_keys:
        verdicts = [each for each in verdicts if each.charge.limit.per != "api_key"]
    found = tuple(each.charge.limit for each in verdicts)
    verdicts += of_keys
    unspent = tuple(each.charge.limit for each in verdicts if not each.used)
    check_anchors(identity.caller, found)

    remarks = Remarks(
        warnings=[*switch_warnings(policy), *owner.mismatches_of_caller(identity, found)]
    )
    remarks.warnings += banned
    remarks.notes += owner.notes()
    is_guess = isinstance(owner.key, str) and identity.who not in policy.customers
    if plan is None and is_guess and len(policy.plans) > 1:
        remarks.notes.append(
            f"the policy does not list this caller, so this is for the plan {identity.plan!r}; "
            "for another, give --plan, or --app with a limiter that has an account hook"
        )
    remarks.notes += (
        f"without --attr {name}=DATE, a period in which nothing is spent yet is the calendar's"
        for name in missing_anchors(identity.caller, unspent)
    )
    if unseen:
        remarks.notes.append(
            f"HotKV cannot peek its native limits, so these are left out: {some_of(unseen)}; set "
            "refundable = true on one to run it as a script"
        )
    if not of_keys:
        remarks.notes += _of_unknown_keys(policy, found)
    answer = {
        "caller": owner.label,
        "plan": identity.plan,
        "limits": [usage_facts(each) for each in verdicts],
    }
    conclude(answer, _show_usage, remarks, as_json=as_json)


def _look_of_usage(engine: Engine, identity: Identity) -> list[Verdict]:
    outcome = run_blocking(peek_at_all(BLOCKING, engine, identity, engine.policy.limits))
    if outcome.degraded:
        raise StoreError(NO_ANSWER)
    return [each for each in outcome.verdicts if not isinstance(each, Placeholder)]


def _of_each_key(engine: Engine, identity: Identity) -> list[Verdict]:
    return [
        verdict
        for digest in listed_keys(engine.policy, identity)
        for verdict in _look_of_usage(engine, replace(identity, key_digest=digest))
        if verdict.charge.limit.per == "api_key"
    ]


def _of_unknown_keys(policy: Policy, shown: Limits) -> Iterator[str]:
    by_key = {x.name for each in policy.limits.values() for x in each.usual if x.per == "api_key"}
    if left_out := sorted(by_key - {limit.name for limit in shown}):
        yield f"give --api-key to see what is kept for each API key: {some_of(left_out)}"


def usage_facts(verdict: Verdict) -> dict[str, Any]:
    limit, who, figures = verdict.charge.limit, verdict.charge.who, usage_of(verdict)
    return limit_facts(limit) | {
        "api_key": who if limit.per == "api_key" and who.startswith("key:") else None,
        "limit": verdict.size,
        "granted": verdict.size - limit.capacity,
        "used": verdict.used,
        "remaining": verdict.remaining,
        **{name: getattr(figures, name) for name in _OF_A_QUOTA},
        "reset_after": None if limit.algorithm.holds_slots else verdict.reset_after / SECOND,
    }


def print_usage(limits: Iterable[Mapping[str, Any]]) -> None:
    print_table(
        ("Name", "Limit", "API key", "Used", "Of", "", "Reserved", "Credit", "Overage", "Resets"),
        (
            (
                each["name"],
                spell_limit(each, in_full=False)
                + (f", {each['granted']:,} granted" if each["granted"] else ""),
                each["api_key"] or "",
                each["used"],
                each["limit"],
                _bar(each["used"], each["limit"]),
                *(each[name] or "" for name in _OF_A_QUOTA),
                f"in {spell_seconds(each['reset_after'])}" if each["reset_after"] else None,
            )
            for each in limits
        ),
    )


def _bar(used: int, size: int) -> str:
    """Empty only if nothing is used, and full only if nothing is left."""
    if not size:
        return f"[{'#' * BAR_WIDTH}]"
    filled = min(BAR_WIDTH, max(used * BAR_WIDTH // size, min(used, 1)))
    return f"[{'#' * filled:.<{BAR_WIDTH}}] {used * 100 // size:>3}%"


def _show_usage(answer: Mapping[str, Any]) -> None:
    on_plan = f", on the plan {answer['plan']}" if answer["plan"] else ""
    say(f"Usage of {answer['caller']}{on_plan}{'' if answer['limits'] else ': no limits to show'}")
    print_usage(answer["limits"])


def reset(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="POLICY [NAME] [KEY]",
            help="A policy file, unless --app is given; a plan or a named limit, unless --all is; "
            "and a caller's id, or the value of the limit's 'per'.",
        ),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Under every plan and named limit, in place of NAME.")
    ] = False,
    is_sure: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before --all.")] = False,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    limits: OwnLimitTexts = None,
    app: LimiterName = None,
    folder: AppFolder = ".",
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Forget what one caller has spent, under one name or under all. Top-ups and history stay."""
    source, rest = read_source(words, app, folder, store, prefix)
    policy, name = source.policy, None
    if everything and len(rest) > 1:
        raise Misuse("--all stands for every NAME, so give only the caller")
    if not everything:
        if not rest:
            raise Misuse("give a plan or a named limit as NAME, or --all for all of one caller's")
        check_limit_name(name := rest.pop(0), policy)
    account = read_account(policy, None, limits)
    key = only_key(rest)
    named = read_caller(policy, key, ip, user, by_api_key, account, is_literal=not everything)
    with source.reach(named, name, may_be_any_key=name in policy.limits) as (engine, owner):
        remarks = Remarks(notes=[*owner.notes()])
        if name is None:
            _reset_all(engine, owner, remarks, asks=not is_sure and _is_at_a_terminal())
        else:
            _reset_one(engine, owner, name, remarks)
        remarks.warnings += ban_warnings(engine, owner)
    conclude({"name": name, "caller": owner.label}, _show_reset, remarks, as_json=as_json)


def _reset_one(engine: Engine, owner: Owner, name: str, remarks: Remarks) -> None:
    budgets = owner.budgets(engine, name)
    limits = budgets.checklist.limits
    remarks.warnings += owner.mismatches(limits)
    had_spent = _spent(budgets, budgets.checklist.on_any_plan, remarks) != []
    _forget(budgets, budgets.checklist.on_any_plan)
    if not had_spent:
        remarks.warnings.append("nothing had been spent; check the caller, the name and the prefix")
    for limit in limits:
        if limit.algorithm.holds_slots:
            remarks.notes.append(f"the slots of {limit.rate} stay taken until their requests end")
        elif limit.per == PER_ALL and budgets.identity.who != EVERYONE:
            remarks.notes.append(
                f"everyone shares {limit.rate}, so it was left alone; to reset it, give the KEY all"
            )


def _reset_all(engine: Engine, owner: Owner, remarks: Remarks, *, asks: bool) -> None:
    """Only the caller's own budgets. One that a team or an address shares is others' too."""
    policy, doomed = engine.policy, []
    shared: dict[str, None] = {}
    for name in (*policy.plans, *policy.limits):
        budgets = replace(owner.budgets(engine, name), values=None)
        limits = budgets.checklist.on_any_plan
        own = tuple(limit for limit in limits if _is_own(limit, budgets))
        shared |= {f"{name} (per {x.per})": None for x in limits if x not in own}
        doomed.append((budgets, own))
    # Plans share a quota, which is shown once, as the caller's own plan has it.
    plan = owner.identity(engine).plan
    doomed.sort(key=lambda each: each[0].checklist.name == plan)
    spent = {x.budget: seen for each in doomed for x, seen in _spent(*each, remarks)}
    if asks and spent:
        _confirm(owner, spent.values())
    for each in doomed:
        _forget(*each)
    remarks.warnings += owner.mismatches(())
    if not spent:
        remarks.warnings.append("nothing had been spent; check the caller and the prefix")
    if shared:
        remarks.notes.append(
            f"budgets that are not this caller's alone stay as they are: {some_of(list(shared))}; "
            "reset those by name"
        )


def _is_at_a_terminal() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))


def _confirm(owner: Owner, spent: Iterable[Verdict | None]) -> None:
    with redirect_stdout(sys.stderr):  # standard output may be for JSON
        say(f"This forgets what {owner.label} has spent. Top-ups and history stay.")
        print_usage(usage_facts(each) for each in spent if each is not None)
        say("")
        is_sure = typer.confirm("Reset all of these?", err=True)
    if not is_sure:
        raise Failure("nothing was reset")


def _is_own(limit: Limit, budgets: Budgets) -> bool:
    identity = budgets.identity
    return (
        limit.per == PER_CALLER
        or (limit.per == "ip" and identity.who.startswith("ip:"))
        or (limit.per == "api_key" and identity.key_digest is not None)
        or (limit.per == PER_ALL and identity.who == EVERYONE)
    )


def _spent(
    budgets: Budgets, limits: Limits, remarks: Remarks
) -> list[tuple[Limit, Verdict | None]]:
    """The limits that have something to forget. A native HotKV limit cannot say, and has None."""
    spent: list[tuple[Limit, Verdict | None]] = []
    for limit in limits:
        try:
            decision = run_blocking(peek_at(BLOCKING, budgets, (limit,)))
        except ConfigError:
            spent.append((limit, None))
            continue
        for verdict in details_of(decision).verdicts:
            if verdict.used if limit.algorithm.follows_calendar else verdict.reset_after:
                spent.append((limit, verdict))
            if verdict.size != limit.capacity:
                remarks.notes.append("top-ups stay, and their ids still count only once")
    return spent


def _forget(budgets: Budgets, limits: Limits) -> None:
    pauses, name = budgets.engine.started().pauses, budgets.checklist.name or ""
    reached = run_blocking(pauses.end(BLOCKING, name, pause_owners(budgets, limits)))
    if not reached or (limits and not run_blocking(forget(BLOCKING, budgets, limits))):
        raise StoreError("it did not take the reset; check that it accepts writes")


def _show_reset(answer: Mapping[str, Any]) -> None:
    say(f"Reset {answer['name'] or 'every limit'} for {answer['caller']}")
