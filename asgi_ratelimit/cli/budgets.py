"""The commands on one caller's budgets: peek, usage, reset and invalidate."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from operator import attrgetter
from typing import Annotated

from typer import Argument, Option, confirm

from ..admission.engine import Engine
from ..calls import controls
from ..calls.accounts import peek_with_attempts
from ..calls.budgets import Budgets, all_budgets
from ..core.caller import EVERYONE, Caller
from ..core.decision import usage_of
from ..core.errors import ConfigError
from ..core.limit import PER_ALL, Limit
from ..core.step import Charge, Op, Placeholder, Verdict
from ..core.units import NEVER, SECOND
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from .callers import (
    CallerOptions,
    HookOptions,
    PolicyAndKey,
    Subject,
    check_anchors,
    mismatches,
    missing_anchors,
)
from .connection import live_engine
from .output import (
    BAR_WIDTH,
    Facts,
    Failure,
    Misuse,
    Report,
    limit_facts,
    some_of,
    spell_limit,
    spell_seconds,
    switch_warnings,
)

PolicyNameAndKey = Annotated[
    list[str] | None,
    Argument(
        metavar="POLICY NAME [KEY]",
        help="A policy file, unless --app is given; a plan or a named limit; and a name from top, "
        "a caller's id, or the value of the limit's 'per'.",
    ),
]
_NO_ANSWER = "it stopped answering, or cannot run these limits; `check --connect` says which"
_OF_A_QUOTA = ("reserved", "credit", "overage")


def peek(
    report: Report,
    options: CallerOptions,
    hook_options: HookOptions,
    words: PolicyNameAndKey = None,
) -> None:
    """Show what a caller has left. Charges nothing."""
    subject = Subject(words, options)
    policy, name = subject.policy, subject.take_name()
    with subject.reach(
        report, hook_options, may_be_any_key=name in policy.limits, prefers_calls_key=True
    ):
        budgets = subject.budgets_of_requests(name)
        plan, limits = budgets.checklist.plan, budgets.checklist.limits
        check_anchors(budgets.identity.caller, limits)
        left = [_left_of(report, budgets, limit) for limit in limits]
    report.warnings += [*switch_warnings(policy), *mismatches(budgets, limits)]
    if hook_options.plan is None and name in policy.limits and policy.limits[name].by_plan:
        report.notes.append(
            f"{name!r} varies by plan, and this is for {plan!r}; for another, give --plan"
        )
    report.findings = {"name": name, "caller": subject.label, "plan": plan, "limits": left}
    report.say(f"{name} for {subject.label}{'' if limits else ' is unlimited'}")
    rows = []
    for x in left:
        next_request = _when(x["retry_after"]) if x["limit"] else "never"
        # A quota's `reset_after` is its period's end, even if it is full already.
        full = _when(0 if x["quota"] and x["remaining"] == x["limit"] else x["reset_after"])
        rows.append((spell_limit(x), x["remaining"], x["limit"], next_request, full))
    report.table(("Limit", "Left", "Of", "Next request", "Full"), rows)


def _left_of(report: Report, budgets: Budgets, limit: Limit) -> Facts:
    if limit.per == PER_ALL:  # whatever the KEY, show the budget that everyone shares
        budgets = replace(budgets, values=None)
    try:
        outcome = run_blocking(peek_with_attempts(BLOCKING, budgets, (limit,)))
    except ConfigError as error:  # a native HotKV limit: the others can still be shown
        report.errors += error.args
        unknown = dict.fromkeys(("remaining", "retry_after", "reset_after"))
        return limit_facts(limit, **unknown) | {"limit": limit.capacity}
    if outcome.degraded:
        raise StoreError(_NO_ANSWER)
    [verdict] = outcome.verdicts
    return limit_facts(limit) | {
        "remaining": verdict.remaining,
        "retry_after": None if verdict.wait == NEVER else verdict.wait / SECOND,
        "reset_after": None if limit.algorithm.holds_slots else verdict.reset_after / SECOND,
        "limit": verdict.size,
    }


def _when(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return f"in {spell_seconds(seconds)}" if seconds else "now"


def usage(
    report: Report, options: CallerOptions, hook_options: HookOptions, words: PolicyAndKey = None
) -> None:
    """Show how much of each of their limits a caller has used. Charges nothing."""
    subject = Subject(words, options)
    policy = subject.policy
    with subject.reach(report, hook_options) as engine:
        identity = subject.identity
        budgets = all_budgets(engine, identity, policy.limits, None)
        charges = budgets.for_usage()
        limits = [charge.limit for charge in charges]
        check_anchors(identity.caller, limits)
        with_each_key = (x for each in budgets.of_each_key() for x in each.for_usage())
        if of_keys := [charge for charge in with_each_key if charge.limit.per == "api_key"]:
            limits = [limit for limit in limits if limit.per != "api_key"]
            charges = [charge for charge in charges if charge.limit.per != "api_key"] + of_keys
        verdicts = _peek_at(engine, charges)
        if subject.is_text:
            verdicts = _with_attempts(budgets, verdicts)
        report.warnings += [*switch_warnings(policy), *_kept_for_others(budgets, limits)]
        _warn_of_ban(report, engine, subject)
        unseen = [
            f"{name} ({limit.rate})"
            for name in filter(None, (identity.plan, *policy.limits))
            for limit in policy.limits_named(name, with_overrides=False)
            if not engine.started().backend.can_peek(limit)
        ]
    is_guess = subject.is_text and identity.who not in policy.customers
    if hook_options.plan is None and is_guess and len(policy.plans) > 1:
        report.notes.append(
            f"the policy does not list this caller, so this is for the plan {identity.plan!r}; "
            "for another, give --plan, or --app with a limiter that has an account hook"
        )
    unspent = (each.charge.limit for each in verdicts if not each.used)
    report.notes += (
        f"without --attr {name}=DATE, a period in which nothing is spent yet is the calendar's"
        for name in missing_anchors(identity.caller, unspent)
    )
    if unseen:
        report.notes.append(
            f"HotKV cannot peek its native limits, so these are left out: {some_of(unseen)}; set "
            "refundable = true on one to run it as a script"
        )
    by_key = {x.name for each in policy.limits.values() for x in each.usual if x.per == "api_key"}
    if not of_keys and (left_out := sorted(by_key - {limit.name for limit in limits})):
        report.notes.append(
            f"give --api-key to see what is kept for each API key: {some_of(left_out)}"
        )
    on_plan = f", on the plan {identity.plan}" if identity.plan else ""
    report.findings = {"caller": subject.label, "plan": identity.plan}
    report.say(f"Usage of {subject.label}{on_plan}{'' if verdicts else ': no limits to show'}")
    add_usage(report, verdicts)


def _peek_at(engine: Engine, charges: Sequence[Charge]) -> list[Verdict]:
    if not charges:
        return []
    outcome = run_blocking(engine.started().store.step(BLOCKING, Op.PEEK, charges))
    if outcome.degraded:
        raise StoreError(_NO_ANSWER)
    return [each for each in outcome.verdicts if not isinstance(each, Placeholder)]


def _with_attempts(budgets: Budgets, verdicts: list[Verdict]) -> list[Verdict]:
    """`attempt` keeps a key's budget under a digest, so the more used of the two is shown."""
    who, digest = budgets.identity.who, budgets.with_any_per().as_secret().identity.who
    attempts = [replace(x.charge, who=digest) for x in verdicts if x.charge.who == who != digest]
    tried = {x.charge.limit: x for x in _peek_at(budgets.engine, attempts)}
    return [max(x, tried.get(x.charge.limit, x), key=attrgetter("used")) for x in verdicts]


def _kept_for_others(budgets: Budgets, limits: Sequence[Limit]) -> Iterator[str]:
    """As `mismatches`, where KEY can only be a caller's id."""
    for limit in limits:
        if limit.per == "api_key":
            yield from mismatches(budgets, [limit])
        elif limit.per == PER_ALL or budgets.caller_decides(limit.per):
            continue
        elif attribute := limit.per.partition("caller.")[2]:
            yield f"{limit.rate} is kept for each {attribute}; give --attr {attribute}=X"
        else:
            yield f"{limit.rate} is kept for each {limit.per}, so use `peek` to see it"


def add_usage(report: Report, verdicts: Iterable[Verdict]) -> None:
    """As the findings' limits, and as a table."""
    report.findings["limits"], rows = [], []
    for verdict in verdicts:
        limit, who, figures = verdict.charge.limit, verdict.charge.who, usage_of(verdict)
        x: Facts = limit_facts(limit) | {
            "api_key": who if limit.per == "api_key" and who.startswith("key:") else None,
            "limit": figures.limit,
            "granted": figures.limit - limit.capacity,
            **{name: getattr(figures, name) for name in ("used", "remaining", *_OF_A_QUOTA)},
            "reset_after": None if limit.algorithm.holds_slots else figures.reset_after,
        }
        report.findings["limits"].append(x)
        granted = f", {x['granted']:,} granted" if x["granted"] else ""
        about = (limit.name, spell_limit(x, in_full=False) + granted, x["api_key"] or "")
        used = (figures.used, figures.limit, _bar(figures.used, figures.limit))
        of_a_quota = (x[name] or "" for name in _OF_A_QUOTA)
        rows.append((*about, *used, *of_a_quota, _when(x["reset_after"] or None)))
    headings = "Name", "Limit", "API key", "Used", "Of", "", *map(str.title, _OF_A_QUOTA), "Resets"
    report.table(headings, rows)


def _bar(used: int, size: int) -> str:
    """Empty only if nothing is used, and full only if nothing is left."""
    if not size:
        return f"[{'#' * BAR_WIDTH}]"
    filled = min(BAR_WIDTH, max(used * BAR_WIDTH // size, min(used, 1)))
    return f"[{'#' * filled:.<{BAR_WIDTH}}] {used * 100 // size:>3}%"


def _warn_of_ban(report: Report, engine: Engine, subject: Subject) -> None:
    """A caller's budgets would otherwise show no cause for a refusal."""
    in_force = run_blocking(controls.bans_in_force(BLOCKING, engine))
    if any(engine.policy.who(each.caller) == subject.identity.who for each in in_force):
        report.warnings.append("this caller is banned, whatever they have left; `unban` ends that")


def reset(
    report: Report,
    options: CallerOptions,
    hook_options: HookOptions,
    words: PolicyNameAndKey = None,
    everything: Annotated[
        bool, Option("--all", help="Under every plan and named limit, in place of NAME.")
    ] = False,
    is_sure: Annotated[bool, Option("--yes", "-y", help="Do not ask before --all.")] = False,
) -> None:
    """Forget what one caller has spent, under one name or under all. Top-ups and history stay."""
    subject = Subject(words, options)
    if everything and len(subject.words) > 1:
        raise Misuse("--all stands for every NAME, so give only the caller")
    name = None if everything else subject.take_name(", or --all for all of one caller's")
    is_limit = name in subject.policy.limits
    with subject.reach(
        report, hook_options, may_be_any_key=is_limit, prefers_calls_key=True
    ) as engine:
        if name is None:
            at_a_terminal = all(x is not None and x.isatty() for x in (sys.stdin, sys.stderr))
            _reset_all(report, subject, asks=at_a_terminal and not is_sure)
        else:
            _reset_one(report, subject.budgets_of_requests(name))
        _warn_of_ban(report, engine, subject)
    report.findings = {"name": name, "caller": subject.label}
    report.say(f"Reset {name or 'every limit'} for {subject.label}")


def _reset_one(report: Report, budgets: Budgets) -> None:
    report.warnings += mismatches(budgets, budgets.checklist.limits)
    if not _spent(report, budgets):
        report.warnings.append("nothing had been spent; check the caller, the name and the prefix")
    _forget(budgets)
    for limit in budgets.checklist.limits:
        if limit.algorithm.holds_slots:
            report.notes.append(f"the slots of {limit.rate} stay taken until their requests end")
        elif limit.per == PER_ALL and budgets.identity.who != EVERYONE:
            report.notes.append(
                f"everyone shares {limit.rate}, so it was left alone; to reset it, give the KEY all"
            )


def _reset_all(report: Report, subject: Subject, *, asks: bool) -> None:
    """Only the caller's own budgets. One that a team or an address shares is others' too."""
    to_reset, shared = [], []
    for name in (*subject.policy.plans, *subject.policy.limits):
        budgets = subject.budgets(name)
        limits = budgets.checklist.on_any_plan
        personal = (x for x in limits if not x.per.startswith("caller."))
        own = tuple(x for x in personal if budgets.caller_decides(x.per))
        shared += [f"{name} (per {x.per})" for x in limits if x not in own]
        to_reset.append(replace(budgets, checklist=replace(budgets.checklist, on_any_plan=own)))
    # Plans share a quota, which is shown once, as the caller's own plan has it.
    to_reset.sort(key=lambda each: each.checklist.name == subject.identity.plan)
    spent = {budget: seen for each in to_reset for budget, seen in _spent(report, each).items()}
    if not spent:
        report.warnings.append("nothing had been spent; check the caller and the prefix")
    elif asks:
        question = Report()
        question.say(f"This forgets what {subject.label} has spent. Top-ups and history stay.")
        add_usage(question, filter(None, spent.values()))
        question.say()
        question.print(stderr=True)
        with redirect_stdout(sys.stderr):  # standard output may be for JSON
            if not confirm("Reset all of these?", err=True):
                raise Failure("nothing was reset")
    for budgets in to_reset:
        _forget(budgets)
    if shared:
        report.notes.append(
            "budgets that are not this caller's alone stay as they are: "
            f"{some_of(list(dict.fromkeys(shared)))}; reset those by name"
        )


def _spent(report: Report, budgets: Budgets) -> dict[str, Verdict | None]:
    """The budgets that have something to forget. A native HotKV limit cannot say, and has None."""
    spent: dict[str, Verdict | None] = {}
    for limit in budgets.checklist.on_any_plan:
        try:
            for verdict in run_blocking(peek_with_attempts(BLOCKING, budgets, (limit,))).verdicts:
                if verdict.used if limit.algorithm.follows_calendar else verdict.reset_after:
                    spent[limit.budget] = verdict
                if verdict.size != limit.capacity:
                    report.notes.append("top-ups stay, and their ids still count only once")
        except ConfigError:
            spent[limit.budget] = None
    return spent


def _forget(budgets: Budgets) -> None:
    if not run_blocking(controls.forget(BLOCKING, budgets, budgets.as_secret())):
        raise StoreError("it did not take the reset; check that it accepts writes")


def invalidate(report: Report, options: CallerOptions, words: PolicyAndKey = None) -> None:
    """Drop what the app's lookup has cached for a caller, or for all, in every worker."""
    subject = Subject(words, options)
    if subject.words and options.user is not None:
        raise Misuse("give KEY or --user ID, not both")
    key: str | Caller | None = None
    with ExitStack() as stack:
        if subject.words or options.replaces_key:
            engine = stack.enter_context(subject.reach(report, HookOptions(), may_be_any_key=True))
            key = subject.caller.id if subject.is_text else subject.caller
        else:
            engine = stack.enter_context(live_engine(subject.policy, subject.app))
        if not run_blocking(controls.invalidate(BLOCKING, engine, key)):
            raise StoreError(
                "it did not take the invalidation; check that it accepts writes and runs scripts"
            )
    label = report.findings["caller"] = None if key is None else subject.label
    report.say(f"Invalidated {label or 'every caller'}; all workers follow within 2 s")
