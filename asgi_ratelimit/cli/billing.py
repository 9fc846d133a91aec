"""The commands that make an entry in a customer's books: grant and adjust."""

import csv
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, fields, replace
from datetime import date, datetime, timedelta
from functools import partial
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

import typer

from ..calls.accounts import (
    all_budgets,
    corrections,
    days_since,
    history_of,
    peek_at,
    send_corrections,
    send_top_ups,
    top_ups,
)
from ..calls.budgets import Budgets
from ..core.books import Books
from ..core.decision import Spend, details_of
from ..core.errors import StoreUnavailable
from ..core.limit import PER_ALL
from ..core.meter import Meter
from ..core.step import Charge, Verdict
from ..core.units import BUILT_IN_UNITS, COST
from ..policy.model import quotas_in
from ..policy.rates import parse_duration
from ..runtime.io import BLOCKING, IO, Coro, run_blocking
from ..stores.contract import StoreError
from .arguments import (
    AppFolder,
    AsJson,
    PrefixOverride,
    StoreOverride,
    check_limit_name,
    check_plan,
)
from .budgets import print_usage, usage_facts
from .callers import (
    Address,
    Attrs,
    ByApiKey,
    HookPlan,
    LimiterName,
    Owner,
    OwnLimitTexts,
    PolicyAndKey,
    Source,
    User,
    VariantPlan,
    check_anchors,
    only_key,
    read_account,
    read_caller,
    read_source,
)
from .check import switch_warnings
from .output import BAR_WIDTH, Failure, Misuse, Remarks, conclude, print_table, say, spell_costs

Words = Annotated[
    list[str],
    typer.Argument(
        metavar="POLICY NAME [KEY] AMOUNT...",
        help="A policy file, unless --app is given; a plan or a named limit; a name from top, or a "
        "caller's id; and then 500, tokens=500, or both.",
    ),
]
EntryId = Annotated[
    str | None, typer.Option("--id", metavar="TEXT", help="The same id counts only once.")
]
_AMOUNT = re.compile(
    r"(?:(\w[\w-]*)\s*=\s*)?([-+]?(?:[0-9]{1,3}(?:[,_][0-9]{3}){1,5}|[0-9]{1,18}))"
)
_HOW = "give the caller and then the amount, as in: acme 500, or: acme tokens=500"


class _Kind(NamedTuple):
    noun: str
    verb: str
    send: Callable[[IO, Budgets, list[Charge]], Coro[None]]
    # The figure that such an entry changes.
    figure: Callable[[Meter], int]


_GRANT = _Kind("grant", "top up", send_top_ups, attrgetter("credit"))
_ADJUSTMENT = _Kind("adjustment", "adjust", send_corrections, attrgetter("used"))


class _Entered(NamedTuple):
    # What was asked for, and what the books took, for each quota.
    changes: list[tuple[Charge, int]]
    answer: dict[str, Any]
    remarks: Remarks


def grant(
    words: Words,
    id: EntryId = None,
    expires: Annotated[
        str | None,
        typer.Option(
            "--expires",
            metavar="WHEN",
            help="never, '90 days' or 2030-01-31T00:00Z. By default, with the period.",
        ),
    ] = None,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    plan: VariantPlan = None,
    attrs: Attrs = None,
    limits: OwnLimitTexts = None,
    app: LimiterName = None,
    folder: AppFolder = ".",
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Top up a caller's quota."""
    source, words = read_source(words, app, folder, store, prefix)
    name, owner, amounts = _read_words(source, words, ip, user, by_api_key, attrs, limits)
    if min(amounts.values()) < 0:
        raise Misuse("a top-up is a whole number from 1; to correct what is used, run adjust")
    make = partial(top_ups, expires=_expiry(expires))
    changes, answer, remarks = _enter(source, name, owner, plan, _GRANT, make, amounts, id)
    granted = {charge.limit.unit: change for charge, change in changes if change}
    if len(granted) < len(changes):
        remarks.notes.append("that id was granted before, and counts only once")
    if granted and not source.has_accounts and not any(each["used"] for each in answer["limits"]):
        remarks.warnings.append("nothing is spent in this period; check the caller and the prefix")
    conclude(answer | {"granted": granted}, _show_grant, remarks, as_json=as_json)


def adjust(
    words: Words,
    id: EntryId = None,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    plan: VariantPlan = None,
    attrs: Attrs = None,
    limits: OwnLimitTexts = None,
    app: LimiterName = None,
    folder: AppFolder = ".",
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Correct what a caller has used of a quota: 500 adds to it, and -500 takes from it."""
    # So that -500 can be an amount, the parser passes on any option that it does not know.
    if unknown := [x for x in words if x.startswith("-") and not _AMOUNT.fullmatch(x)]:
        option = unknown[0].partition("=")[0]
        raise Misuse(f"{option:.30} is no option or whole number (see 'adjust --help')")
    source, words = read_source(words, app, folder, store, prefix)
    name, owner, amounts = _read_words(source, words, ip, user, by_api_key, attrs, limits)
    changes, answer, remarks = _enter(
        source, name, owner, plan, _ADJUSTMENT, corrections, amounts, id
    )
    for charge, change in changes:
        if id is not None and not change:
            cause = "" if charge.amount > 0 else ", or nothing is used in this period"
            remarks.notes.append(f"that id was entered before, and counts only once{cause}")
        elif change != charge.amount:
            remarks.warnings.append(
                f"only {-change:,} of {charge.limit.rate} was used in this period, so no more was "
                "given back; `grant` can give the rest as credit"
            )
    by_size = sorted(changes, key=lambda each: abs(each[1]))
    adjusted = {charge.limit.unit: change for charge, change in by_size if change}
    conclude(answer | {"adjusted": adjusted}, _show_adjustment, remarks, as_json=as_json)


def _read_words(
    source: Source,
    words: Sequence[str],
    ip: str | None,
    user: str | None,
    by_api_key: bool,
    attrs: Sequence[str] | None,
    limits: Sequence[str] | None,
) -> tuple[str, Owner, dict[str, int]]:
    if not words:
        raise Misuse(f"give a plan or a named limit as NAME; then {_HOW}")
    policy, (name, *rest) = source.policy, words
    check_limit_name(name, policy)
    key = rest.pop(0) if rest and ip is None and user is None and not by_api_key else None
    amounts = _amounts(rest)
    account = read_account(policy, attrs, limits)
    return name, read_caller(policy, key, ip, user, by_api_key, account), amounts


def _amounts(texts: Sequence[str]) -> dict[str, int]:
    """By unit. No message repeats a word, since a misplaced one may be an API key."""
    amounts: dict[str, int] = {}
    for text in texts:
        match = _AMOUNT.fullmatch(text.strip())
        if not match or not (amount := int(match[2].replace(",", ""))):
            raise Misuse(f"an amount is a whole number from 1; {_HOW}")
        unit = COST if match[1] in (None, *BUILT_IN_UNITS) else match[1]
        if unit in amounts:
            raise Misuse(f"two amounts are in the same unit; {_HOW}")
        amounts[unit] = amount
    if not amounts:
        raise Misuse(f"the caller or the amount is missing; {_HOW}")
    return amounts


def _expiry(text: str | None) -> datetime | timedelta | str | None:
    if text is None or (text := text.strip()).lower() == "never":
        return text and "never"
    with suppress(ValueError):
        return timedelta(microseconds=parse_duration(text))
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(text)).tzinfo is not None:
            return moment
    raise Misuse(
        "--expires: expected never, a length such as '90 days', or a time with a zone such as "
        "2030-01-31T00:00Z"
    )


def _enter(
    source: Source,
    name: str,
    named: Owner,
    plan: str | None,
    kind: _Kind,
    make: Callable[..., list[Charge]],
    amounts: Mapping[str, int],
    id: str | None,
) -> _Entered:
    if id is not None and not id.strip():
        raise Misuse("--id is empty; is a shell variable unset?")
    units = {unit: amount for unit, amount in amounts.items() if unit != COST}
    with source.reach(named, name) as (engine, owner):
        budgets = owner.budgets_of_call(engine, name, plan)
        _check_quotas(budgets, amounts, kind)
        try:
            charges = make(budgets, amount=amounts.get(COST, 0), id=id, units=units)
            quotas = tuple(charge.limit for charge in charges)
            check_anchors(budgets.identity.caller, quotas)
            for charge in charges:
                _check_owner(budgets, charge, kind)
            changes = _send(budgets, charges, kind)
        except ValueError as error:
            raise Misuse(*error.args) from None
        except StoreUnavailable as error:
            unsafe = "" if id else ". This one had no --id, so look at `usage` first"
            raise Failure(f"{error}{unsafe}") from None
        after = _look(budgets, charges, kind)
    remarks = Remarks(warnings=[*switch_warnings(source.policy), *owner.mismatches(quotas)])
    remarks.notes += owner.notes()
    remarks.notes += (f"everyone shares {x.rate}" for x in quotas if x.per == PER_ALL)
    answer = {"name": name, "caller": owner.label, "limits": [*map(usage_facts, after)]}
    return _Entered(changes, answer, remarks)


def _send(budgets: Budgets, charges: Sequence[Charge], kind: _Kind) -> list[tuple[Charge, int]]:
    """Each change is read inside its entry, where the caller's own requests cannot blur it."""
    changes = [(charge, 0) for charge in charges]

    def enter(books: Books, position: int) -> str | None:
        charge, before = charges[position], kind.figure(books.meter)
        assert charge.entry is not None
        problem = charge.entry(books)
        changes[position] = charge, kind.figure(books.meter) - before
        return problem

    watched = [replace(x, entry=partial(enter, position=i)) for i, x in enumerate(charges)]
    with redirect_stdout(sys.stderr):  # the app's `on_threshold` may print
        run_blocking(kind.send(BLOCKING, budgets, watched))
    return changes


def _check_quotas(budgets: Budgets, amounts: Mapping[str, int], kind: _Kind) -> None:
    name, quotas = budgets.checklist.name, quotas_in(budgets.checklist.limits)
    if not quotas:
        raise Misuse(
            f"{name!r} has no quota for this caller, so there is nothing to {kind.verb}; if their "
            "plan or limits from a hook have one, give --app, --plan or --limit"
        )
    counted = {COST if limit.unit in BUILT_IN_UNITS else limit.unit for limit in quotas}
    if unknown := amounts.keys() - counted:
        ways = " or ".join("N" if unit == COST else f"{unit}=N" for unit in sorted(counted))
        raise Misuse(f"{name!r} has no quota in {min(unknown):.60}; give {ways}")


def _check_owner(budgets: Budgets, charge: Charge, kind: _Kind) -> None:
    """A quota that is kept for each team, say, must be changed for the caller's team."""
    limit, caller = charge.limit, budgets.identity.caller
    of, _, attribute = limit.per.partition(".")
    if of != "caller" or not attribute:
        return
    # KEY stands for the attribute's value, unless it is the id of a customer who has one.
    is_misread = attribute in (caller.attrs or {}) and (
        charge.who != replace(budgets, values=None).who(limit.per)
    )
    if is_misread or charge.who == budgets.identity.who:
        raise Misuse(
            f"{limit.rate} is kept for each {limit.per}; give --attr {attribute}=VALUE, or this "
            f"{kind.noun} would reach nobody"
        )


def _look(budgets: Budgets, charges: Sequence[Charge], kind: _Kind) -> Sequence[Verdict]:
    decision = run_blocking(peek_at(BLOCKING, budgets, tuple(each.limit for each in charges)))
    if decision.degraded:
        raise StoreError(f"it took the {kind.noun}, and then stopped answering")
    return details_of(decision).all_verdicts


def _show_grant(answer: Mapping[str, Any]) -> None:
    what = spell_costs(answer["granted"]) or "nothing"
    say(f"Granted {what} to {answer['caller']} under {answer['name']}")
    print_usage(answer["limits"])


def _show_adjustment(answer: Mapping[str, Any]) -> None:
    what = spell_costs(answer["adjusted"]) or "nothing"
    say(f"Adjusted the usage of {answer['caller']} under {answer['name']} by {what}")
    print_usage(answer["limits"])


_PARTS = ("included", "granted", "overage")
# Where a spreadsheet could begin a cell with a formula, whichever separator it splits at.
_BEFORE_A_FORMULA = re.compile(r"""(^|[,;\t\r\n])(?=[\s"]*[=+@-])""")
_MAY_BE_A_NUMBER = re.compile(r"\s*[.(]?\d")


def history(
    words: PolicyAndKey = None,
    since: Annotated[
        str | None, typer.Option("--since", metavar="DATE", help="The first day, as 2025-01-31.")
    ] = None,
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
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Show what a caller was billed on each day."""
    if as_json and as_csv:
        raise Misuse("give --json or --csv, not both")
    first_day = None if since is None else _date(since)
    source, rest = read_source(words, app, folder, store, prefix)
    policy = source.policy
    check_plan(plan, policy)
    account = read_account(policy, attrs, limits)
    named = read_caller(policy, only_key(rest), ip, user, by_api_key, account)
    with source.reach(named, None) as (engine, owner):
        identity = owner.identity(engine, plan)
        budgets = all_budgets(engine, identity, policy.limits, None)
        check_anchors(identity.caller, budgets.checklist.limits)
        knows_plan = plan is not None or identity.caller.plan is not None
        try:
            spends = run_blocking(history_of(BLOCKING, budgets, knows_plan=knows_plan))
        except StoreUnavailable as error:
            raise Failure(str(error)) from None

    remarks = Remarks(notes=[*owner.notes()])
    if not spends:
        remarks.warnings.append("no quota has been used; check the caller and the prefix")
    days = [
        asdict(each) | {"start": each.start.isoformat(), "end": each.end.isoformat()}
        for each in days_since(first_day, spends)
    ]
    # A KEY that has been billed is an id, so it can be shown.
    answer = {"caller": identity.name if spends else owner.label, "days": days}
    if as_csv:
        _print_csv(answer)
        with redirect_stdout(sys.stderr):
            conclude(answer, lambda _: None, remarks, as_json=False)
    else:
        conclude(answer, _show, remarks, as_json=as_json)


def _date(text: str) -> date:
    try:
        return date.fromisoformat(text.strip())
    except ValueError:
        raise Misuse("--since: expected a date, as in --since 2025-01-31") from None


def _print_csv(answer: Mapping[str, Any]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["caller", *(each.name for each in fields(Spend))])
    for day in answer["days"]:
        row = day | {"name": _as_text(day["name"]), "closed": str(day["closed"]).lower()}
        writer.writerow([_as_text(answer["caller"]), *row.values()])


def _as_text(text: str) -> str:
    """With an apostrophe before what a spreadsheet would take for a formula or a number."""
    return ("'" if _MAY_BE_A_NUMBER.match(text) else "") + _BEFORE_A_FORMULA.sub(r"\1'", text)


def _show(answer: Mapping[str, Any]) -> None:
    days = answer["days"]
    say(f"History of {answer['caller']}{'' if days else ': no days to show'}")
    largest = {unit: _largest(days, unit) for unit in {day["unit"] for day in days}}
    print_table(
        ("Day", "Name", "Unit", "Included", "Granted", "Overage", "", ""),
        (
            (
                _spell_start(day["start"]),
                day["name"],
                "" if day["unit"] in BUILT_IN_UNITS else day["unit"],
                *(day[part] for part in _PARTS),
                _bar(_total(day), largest[day["unit"]]),
                "" if day["closed"] else "open",
            )
            for day in days
        ),
    )


def _spell_start(start: str) -> str:
    """With the time, if a period began during the day."""
    return start[:16].replace("T", " ").removesuffix(" 00:00")


def _total(day: Mapping[str, Any]) -> int:
    return sum(day[part] for part in _PARTS)


def _largest(days: Sequence[Mapping[str, Any]], unit: str) -> int:
    return max(abs(_total(day)) for day in days if day["unit"] == unit)


def _bar(total: int, largest: int) -> str:
    length = total and max(1, abs(total) * BAR_WIDTH // largest)
    return ("#" if total > 0 else "-") * length
