"""The commands on a customer's books: grant, adjust and history."""

import csv
import re
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, fields
from datetime import date, datetime, timedelta
from typing import Annotated

from typer import Argument, Exit, Option

from ..admission.demand import owner_from_caller
from ..calls.accounts import Entry, days_since, history_of
from ..calls.budgets import Budgets, all_budgets
from ..core.decision import Spend
from ..core.errors import StoreUnavailable
from ..core.limit import PER_ALL
from ..core.step import Charge
from ..core.units import BUILT_IN_UNITS, COST
from ..policy.model import quotas_in
from ..policy.rates import parse_duration
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from .budgets import add_usage
from .callers import CallerOptions, HookOptions, PolicyAndKey, Subject, check_anchors, mismatches
from .output import BAR_WIDTH, Failure, Misuse, Report, as_misuse, spell_costs, switch_warnings

Words = Annotated[
    list[str],
    Argument(
        metavar="POLICY NAME [KEY] AMOUNT...",
        help="A policy file, unless --app is given; a plan or a named limit; a name from top, or a "
        "caller's id; and then 500, tokens=500, or both.",
    ),
]
EntryId = Annotated[str | None, Option(metavar="TEXT", help="The same id counts only once.")]
_AMOUNT = re.compile(
    r"(?:(\w[\w-]*)\s*=\s*)?([-+]?(?:[0-9]{1,3}(?:[,_][0-9]{3}){1,5}|[0-9]{1,18}))"
)
_HOW = "give the caller and then the amount, as in: acme 500, or: acme tokens=500"
_WHEN = "never, '90 days' or 2030-01-31T00:00Z. By default, with the period."
# Where a spreadsheet could begin a cell with a formula, whichever separator it splits at.
_BEFORE_A_FORMULA = re.compile(r"""(^|[,;\t\r\n])(?=[\s"]*[=+@-])""")
_MAY_BE_A_NUMBER = re.compile(r"\s*[.(]?\d")


def grant(
    report: Report,
    options: CallerOptions,
    hook_options: HookOptions,
    words: Words,
    id: EntryId = None,
    expires: Annotated[str | None, Option(metavar="WHEN", help=_WHEN)] = None,
) -> None:
    """Top up a caller's quota."""
    subject = Subject(words, options)
    amount, units = _take_amounts(subject, options)
    if min(amount, *units.values(), 0) < 0:
        raise Misuse("a top-up is a whole number from 1; to correct what is used, run adjust")
    entry = Entry(amount, units, id, _expiry(expires), is_grant=True)
    if not all(taken := [n for _, n in _enter(report, subject, hook_options, entry)]):
        report.notes.append("that id was granted before, and counts only once")
    is_unused = not any(each["used"] for each in report.findings["limits"])
    if any(taken) and is_unused and not subject.has_accounts:
        report.warnings.append("nothing is spent in this period; check the caller and the prefix")


def adjust(
    report: Report,
    options: CallerOptions,
    hook_options: HookOptions,
    words: Words,
    id: EntryId = None,
) -> None:
    """Correct what a caller has used of a quota: 500 adds to it, and -500 takes from it."""
    # So that -500 can be an amount, the parser passes on any option that it does not know.
    if unknown := [x for x in words if x.startswith("-") and not _AMOUNT.fullmatch(x)]:
        option = unknown[0].partition("=")[0]
        raise Misuse(f"{option:.30} is no option or whole number (see 'adjust --help')")
    subject = Subject(words, options)
    entry = Entry(*_take_amounts(subject, options), id)
    for charge, taken in _enter(report, subject, hook_options, entry):
        if id is not None and not taken:
            cause = "" if charge.amount > 0 else ", or nothing is used in this period"
            report.notes.append(f"that id was entered before, and counts only once{cause}")
        elif taken != charge.amount:
            report.warnings.append(
                f"only {-taken:,} of {charge.limit.rate} was used in this period, so no more was "
                "given back; `grant` can give the rest as credit"
            )


def _take_amounts(subject: Subject, options: CallerOptions) -> tuple[int, dict[str, int]]:
    """Takes NAME too. Returns the amount in cost or requests, and those in other units."""
    subject.take_name(f"; then {_HOW}")
    start = 0 if options.replaces_key else 1
    amounts: dict[str, int] = {}
    for text in subject.words[start:]:
        match = _AMOUNT.fullmatch(text.strip())
        if not match or not (amount := int(match[2].replace(",", ""))):
            raise Misuse(f"an amount is a whole number from 1; {_HOW}")
        unit = COST if match[1] in (None, *BUILT_IN_UNITS) else match[1]
        if unit in amounts:
            raise Misuse(f"two amounts are in the same unit; {_HOW}")
        amounts[unit] = amount
    if not amounts:
        raise Misuse(f"the caller or the amount is missing; {_HOW}")
    del subject.words[start:]
    return amounts.pop(COST, 0), amounts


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
    report: Report, subject: Subject, hook_options: HookOptions, entry: Entry
) -> list[tuple[Charge, int]]:
    """Returns what was asked of each quota, and how much its books took."""
    if isinstance(entry.id, str) and not entry.id.strip():
        raise Misuse("--id is empty; is a shell variable unset?")
    with subject.reach(report, hook_options):
        budgets = subject.budgets(name := subject.name or "")
        _check_units(budgets, entry)
        try:
            with as_misuse(), redirect_stdout(sys.stderr):  # the app's `on_threshold` may print
                charges = entry.charges(budgets)
                quotas = tuple(charge.limit for charge in charges)
                check_anchors(budgets.identity.caller, quotas)
                for charge in charges:
                    _check_owner(budgets, charge, entry)
                taken = run_blocking(entry.post(BLOCKING, budgets, charges))
        except StoreUnavailable as error:
            unsafe = "" if entry.id else ". This one had no --id, so look at `usage` first"
            raise Failure(f"{error}{unsafe}") from None
        after = run_blocking(budgets.peek(BLOCKING, quotas))
        if after.degraded:
            raise StoreError(f"it took the {entry.noun}, and then stopped answering")
    report.warnings += [*switch_warnings(subject.policy), *mismatches(budgets, quotas)]
    report.notes += (f"everyone shares {x.rate}" for x in quotas if x.per == PER_ALL)
    changes = list(zip(charges, taken, strict=True))
    # Of several quotas in one unit, the one that took most speaks for them.
    by_unit = {x.limit.unit: n for x, n in sorted(changes, key=lambda each: abs(each[1])) if n}
    what, whose = spell_costs(by_unit) or "nothing", f"{subject.label} under {name}"
    report.findings = {"name": name, "caller": subject.label}
    if entry.is_grant:
        report.say(f"Granted {what} to {whose}")
    else:
        report.say(f"Adjusted the usage of {whose} by {what}")
    add_usage(report, after.verdicts)
    report.findings["granted" if entry.is_grant else "adjusted"] = by_unit
    return changes


def _check_units(budgets: Budgets, entry: Entry) -> None:
    """As the limiter does, but with a fix in the command's terms."""
    name, quotas = budgets.checklist.name, quotas_in(budgets.checklist.limits)
    if not quotas:
        raise Misuse(
            f"{name!r} has no quota for this caller, so there is nothing to {entry.verb}; if their "
            "plan or limits from a hook have one, give --app, --plan or --limit"
        )
    counted = {COST if limit.unit in BUILT_IN_UNITS else limit.unit for limit in quotas}
    if unknown := {*entry.units, *([COST] if entry.amount else [])} - counted:
        ways = " or ".join("N" if unit == COST else f"{unit}=N" for unit in sorted(counted))
        raise Misuse(f"{name!r} has no quota in {min(unknown):.60}; give {ways}")


def _check_owner(budgets: Budgets, charge: Charge, entry: Entry) -> None:
    """A quota that is kept for each team, say, must be changed for the caller's team."""
    limit, identity = charge.limit, budgets.identity
    if not limit.per.startswith("caller."):
        return
    # KEY stands for the attribute's value, unless it is the id of a customer who has one.
    is_misread = budgets.caller_decides(limit.per) and (
        charge.who != owner_from_caller(limit.per, identity)
    )
    if is_misread or charge.who == identity.who:
        raise Misuse(
            f"{limit.rate} is kept for each {limit.per}; give --attr "
            f"{limit.per.removeprefix('caller.')}=VALUE, or this {entry.noun} would reach nobody"
        )


def history(
    report: Report,
    options: CallerOptions,
    hook_options: HookOptions,
    words: PolicyAndKey = None,
    since: Annotated[
        str | None, Option(metavar="DATE", help="The first day, as 2025-01-31.")
    ] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Show what a caller was billed on each day."""
    if report.as_json and as_csv:
        raise Misuse("give --json or --csv, not both")
    try:
        first_day = None if since is None else date.fromisoformat(since.strip())
    except ValueError:
        raise Misuse("--since: expected a date, as in --since 2025-01-31") from None
    subject = Subject(words, options)
    with subject.reach(report, hook_options) as engine:
        caller = subject.identity.caller
        budgets = all_budgets(engine, subject.identity, subject.policy.limits, None)
        check_anchors(caller, budgets.checklist.limits)
        spends = run_blocking(history_of(BLOCKING, budgets, knows_plan=caller.plan is not None))
    if not spends:
        report.warnings.append("no quota has been used; check the caller and the prefix")
    # A KEY that has been billed is an id, so it can be shown.
    label = subject.identity.name if spends else subject.label
    spends = days_since(first_day, spends)
    days = [asdict(x) | {"start": x.start.isoformat(), "end": x.end.isoformat()} for x in spends]
    if as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(["caller", *(each.name for each in fields(Spend))])
        for day in days:
            row = day | {"name": _as_text(day["name"]), "closed": str(day["closed"]).lower()}
            writer.writerow([_as_text(label), *row.values()])
        report.print(stderr=True)
        raise Exit
    report.findings = {"caller": label, "days": days}
    report.say(f"History of {label}{'' if days else ': no days to show'}")
    totals = {x: x.included + x.granted + x.overage for x in spends}
    largest = {x.unit: abs(totals[x]) for x in sorted(spends, key=lambda x: abs(totals[x]))}
    rows = []
    for x, total in totals.items():
        start = f"{x.start:%Y-%m-%d %H:%M}".removesuffix(" 00:00")  # a period may begin mid-day
        length = total and max(1, abs(total) * BAR_WIDTH // largest[x.unit])
        bar, state = ("#" if total > 0 else "-") * length, "" if x.closed else "open"
        unit = "" if x.unit in BUILT_IN_UNITS else x.unit
        rows.append((start, x.name, unit, x.included, x.granted, x.overage, bar, state))
    report.table(("Day", "Name", "Unit", "Included", "Granted", "Overage", "", ""), rows)


def _as_text(text: str) -> str:
    """With an apostrophe before what a spreadsheet would take for a formula or a number."""
    return ("'" if _MAY_BE_A_NUMBER.match(text) else "") + _BEFORE_A_FORMULA.sub(r"\1'", text)
