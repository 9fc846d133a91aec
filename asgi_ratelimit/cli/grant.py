"""`grant`: a top-up of one caller's quota."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer

from ..admission.engine import Engine
from ..calls.accounts import peek_at, send_top_ups, top_ups
from ..calls.budgets import Budgets
from ..core.decision import details_of
from ..core.errors import ConfigError, StoreUnavailable
from ..core.limit import PER_ALL
from ..core.step import Charge, Verdict
from ..core.units import BUILT_IN_UNITS, COST
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from .account import Attrs, OwnLimitTexts, check_anchors, read_account
from .advice import switch_warnings
from .arguments import AsJson, Name, PolicyPath, PrefixOverride, StoreOverride, load_for_name
from .connection import NO_ANSWER, live_engine
from .failures import Failure, Misuse
from .output import Remarks, conclude, say
from .owner import Address, ByApiKey, User, VariantPlan, choose_owner
from .usage import print_usage, usage_facts
from .wording import spell_costs

_AMOUNT = re.compile(r"(?:([\w-]+)\s*=\s*)?([0-9]{1,3}(?:[,_][0-9]{3}){1,5}|[0-9]{1,18})")
_HOW = "give the caller and then the amount, as in: acme 500, or: acme tokens=500"


def grant(
    path: PolicyPath,
    name: Name,
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[KEY] AMOUNT...", help="A name or an id; then 500, tokens=500, or both."
        ),
    ],
    id: Annotated[
        str | None, typer.Option("--id", metavar="TEXT", help="The same id counts only once.")
    ] = None,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    plan: VariantPlan = None,
    attrs: Attrs = None,
    limits: OwnLimitTexts = None,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Top up a caller's quota, until its period ends."""
    policy = load_for_name(path, store, prefix, name)
    has_key = ip is None and user is None and not by_api_key
    key, *texts = words if has_key else (None, *words)
    amounts = _amounts(texts)
    if id is not None and not id.strip():
        raise Misuse("--id is empty; is a shell variable unset?")
    account = read_account(policy, attrs, limits)
    owner = choose_owner(policy, name, key, ip, user, by_api_key, account)
    with live_engine(policy) as engine:
        budgets = owner.budgets_of_call(engine, name, plan)
        charges = _checked_top_ups(budgets, amounts, id)
        before = _look(engine, budgets, charges)
        try:
            run_blocking(send_top_ups(BLOCKING, engine, charges))
        except StoreUnavailable as error:
            unsafe = "" if id else ". This one had no --id, so look at `usage` first"
            raise Failure(f"{error}{unsafe}") from None
        try:
            after = _look(engine, budgets, charges)
        except StoreError:
            raise StoreError("it took the grant, and then stopped answering") from None

    quotas = tuple(charge.limit for charge in charges)
    remarks = Remarks(warnings=[*switch_warnings(policy), *owner.mismatches(quotas)])
    remarks.notes += owner.notes()
    added = {
        charge.limit.unit: charge.amount
        for charge, old, new in zip(charges, before, after, strict=True)
        if id is None or new.size != old.size
    }
    if len(added) < len(charges):
        remarks.notes.append("that id was granted before, and counts only once")
    if added and not any(each.used for each in after):
        remarks.warnings.append("nothing is spent in this period; check the caller and the prefix")
    remarks.notes += (f"everyone shares {x.rate}" for x in quotas if x.per == PER_ALL)
    answer = {
        "name": name,
        "caller": owner.label,
        "granted": added,
        "limits": [usage_facts(verdict) for verdict in after],
    }
    conclude(answer, _show, remarks, as_json=as_json)


def _amounts(texts: Sequence[str | None]) -> dict[str, int]:
    """By unit. No message repeats a word, since a misplaced one may be an API key."""
    amounts: dict[str, int] = {}
    for text in texts:
        match = _AMOUNT.fullmatch((text or "").strip())
        if not match or not (amount := int(match[2].replace(",", ""))):
            raise Misuse(f"an amount is a whole number from 1; {_HOW}")
        unit = COST if match[1] in (None, *BUILT_IN_UNITS) else match[1]
        if unit in amounts:
            raise Misuse(f"two amounts are in the same unit; {_HOW}")
        amounts[unit] = amount
    if not amounts:
        raise Misuse(f"the caller or the amount is missing; {_HOW}")
    return amounts


def _checked_top_ups(budgets: Budgets, amounts: Mapping[str, int], id: str | None) -> list[Charge]:
    units = {unit: amount for unit, amount in amounts.items() if unit != COST}
    quotas = [limit for limit in budgets.checklist.limits if limit.algorithm.follows_calendar]
    if not quotas:
        raise Misuse(
            f"{budgets.checklist.name!r} has no quota for this caller, so there is nothing to top "
            "up; if their plan or limits from a hook have one, give --plan or --limit"
        )
    counted = {COST if limit.unit in BUILT_IN_UNITS else limit.unit for limit in quotas}
    if unknown := amounts.keys() - counted:
        ways = " or ".join("N" if unit == COST else f"{unit}=N" for unit in sorted(counted))
        raise Misuse(f"{budgets.checklist.name!r} has no quota in {min(unknown):.60}; give {ways}")
    try:
        charges = top_ups(budgets, amounts.get(COST, 0), id, units)
    except (ConfigError, ValueError) as error:
        raise Misuse(*error.args) from None
    check_anchors(budgets.identity.caller, tuple(charge.limit for charge in charges))
    for charge in charges:
        _check_owner(budgets, charge)
    return charges


def _check_owner(budgets: Budgets, charge: Charge) -> None:
    """A quota that is kept for each team, say, must be topped up for the caller's team."""
    limit, caller = charge.limit, budgets.identity.caller
    kind, _, attribute = limit.per.partition(".")
    if kind != "caller" or not attribute:
        return
    # KEY stands for the attribute's value, unless it is the id of a customer who has one.
    is_misread = attribute in (caller.attrs or {}) and (
        charge.who != replace(budgets, values=None).who(limit.per)
    )
    if is_misread or charge.who == budgets.identity.who:
        raise Misuse(
            f"{limit.rate} is kept for each {limit.per}; give --attr {attribute}=VALUE, or this "
            "caller's top-up would reach nobody"
        )


def _look(engine: Engine, budgets: Budgets, charges: Sequence[Charge]) -> Sequence[Verdict]:
    limits = tuple(charge.limit for charge in charges)
    decision = run_blocking(peek_at(BLOCKING, budgets, limits))
    if decision.degraded:
        raise StoreError(NO_ANSWER)
    return details_of(decision).verdicts


def _show(answer: Mapping[str, Any]) -> None:
    what = spell_costs(answer["granted"]) or "nothing"
    say(f"Granted {what} to {answer['caller']} under {answer['name']}")
    print_usage(answer["limits"])
