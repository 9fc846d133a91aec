"""`usage`: where one caller stands with each of their limits."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer

from ..calls.accounts import peek_at_all
from ..core.step import Placeholder, Verdict
from ..core.units import SECOND
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from .account import Attrs, OwnLimitTexts, check_anchors, missing_anchors, read_account
from .advice import some_of, switch_warnings
from .arguments import AsJson, PolicyPath, PrefixOverride, StoreOverride, check_plan, load_policy
from .bans import ban_warnings
from .connection import NO_ANSWER, live_engine
from .output import Remarks, conclude, print_table, say
from .owner import Address, ByApiKey, KeyOrName, User, choose_owner
from .wording import limit_facts, spell_limit, spell_seconds

_BAR_WIDTH = 20


def usage(
    path: PolicyPath,
    key: KeyOrName = None,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    plan: Annotated[
        str | None, typer.Option("--plan", metavar="PLAN", help="The plan that a hook would give.")
    ] = None,
    attrs: Attrs = None,
    limits: OwnLimitTexts = None,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Show how much of each of their limits a caller has used. Charges nothing."""
    policy = load_policy(path, store, prefix)
    check_plan(plan, policy)
    account = read_account(policy, attrs, limits)
    owner = choose_owner(policy, None, key, ip, user, by_api_key, account)
    with live_engine(policy) as engine:
        identity = owner.identity(engine, plan)
        outcome = run_blocking(peek_at_all(BLOCKING, engine, identity, policy.limits))
        if outcome.degraded:
            raise StoreError(NO_ANSWER)
        banned = ban_warnings(engine, owner)
        unseen = [
            f"{name} ({limit.rate})"
            for name in filter(None, (identity.plan, *policy.limits))
            for limit in policy.limits_named(name, with_overrides=False)
            if not engine.start().backend.can_peek(limit)
        ]
    verdicts = [each for each in outcome.verdicts if not isinstance(each, Placeholder)]
    found = tuple(each.charge.limit for each in verdicts)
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
            "for another, give --plan"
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
    answer = {
        "caller": owner.label,
        "plan": identity.plan,
        "limits": [usage_facts(each) for each in verdicts],
    }
    conclude(answer, _show, remarks, as_json=as_json)


def usage_facts(verdict: Verdict) -> dict[str, Any]:
    limit = verdict.charge.limit
    return limit_facts(limit) | {
        "limit": verdict.size,
        "granted": verdict.size - limit.capacity,
        "used": verdict.used,
        "remaining": verdict.remaining,
        "reset_after": None if limit.algorithm.holds_slots else verdict.reset_after / SECOND,
    }


def print_usage(limits: Iterable[Mapping[str, Any]]) -> None:
    print_table(
        ("Name", "Limit", "Used", "Of", "", "Resets"),
        (
            (
                each["name"],
                spell_limit(each, in_full=False)
                + (f", {each['granted']:,} granted" if each["granted"] else ""),
                each["used"],
                each["limit"],
                _bar(each["used"], each["limit"]),
                f"in {spell_seconds(each['reset_after'])}" if each["reset_after"] else None,
            )
            for each in limits
        ),
    )


def _bar(used: int, size: int) -> str:
    """Empty only if nothing is used, and full only if nothing is left."""
    if not size:
        return f"[{'#' * _BAR_WIDTH}]"
    filled = min(_BAR_WIDTH, max(used * _BAR_WIDTH // size, min(used, 1)))
    return f"[{'#' * filled:.<{_BAR_WIDTH}}] {used * 100 // size:>3}%"


def _show(answer: Mapping[str, Any]) -> None:
    on_plan = f", on the plan {answer['plan']}" if answer["plan"] else ""
    say(f"Usage of {answer['caller']}{on_plan}{'' if answer['limits'] else ': no limits to show'}")
    print_usage(answer["limits"])
