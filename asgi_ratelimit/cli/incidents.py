"""The commands on who is refused, and on shutting them out: stats, top, bans, ban and unban."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from enum import StrEnum
from functools import partial
from typing import Annotated

from rich.console import Group
from rich.live import Live
from typer import Argument, Exit, Option

from ..admission.engine import Engine
from ..calls import controls
from ..core.address import Networks, parse_address
from ..core.caller import AddressCaller, Caller, key_safe
from ..core.units import SECOND
from ..policy.model import Policy
from ..policy.rates import parse_duration
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from ..stores.shared import MINUTES
from .arguments import PolicyOptions, check_limit_name
from .callers import CallerOptions, PolicyAndKey, Subject, name_of
from .connection import live_engine
from .output import (
    Facts,
    Misuse,
    Report,
    as_misuse,
    console,
    counted,
    limit_facts,
    spell_limit,
    spell_seconds,
    switch_warnings,
    without_passwords,
)

_REFRESH_SECONDS = 2
_SHORTEST_API_KEY = 12


def _store_facts(policy: Policy) -> Facts:
    return {"store": policy.store.url.shown, "prefix": policy.store.prefix}


def stats(
    report: Report,
    file: PolicyOptions,
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A plan or named limit; all by default.")
    ] = None,
) -> None:
    """Show how many requests each limit has allowed and denied."""
    policy, limits = file.load(), []
    if name is not None:
        check_limit_name(name, policy)
    with live_engine(policy) as engine:
        for each in (*policy.plans, *policy.limits) if name is None else (name,):
            totals = run_blocking(engine.started().stats.read(BLOCKING, policy, each, insist=True))
            limits += [
                limit_facts(limit, allowed=x.allowed, denied=x.denied, keys=x.keys)
                for limit, x in zip(policy.limits_named(each), totals, strict=True)
            ]
    report.warnings += switch_warnings(policy)
    report.findings = _store_facts(policy) | {"limits": limits}
    nothing = "" if limits else ": none, since an unlimited plan counts nothing"
    report.say(f"Totals under the prefix {policy.store.prefix}{nothing}")
    rows = ((x["name"], spell_limit(x), x["allowed"], x["denied"], x["keys"]) for x in limits)
    report.table(("Name", "Limit", "Allowed", "Denied", "Keys"), rows)


class By(StrEnum):
    denied = "denied"
    allowed = "allowed"


def top(
    report: Report,
    file: PolicyOptions,
    count: Annotated[
        int, Option("-n", "--count", metavar="N", min=1, help="How many callers to show.")
    ] = 10,
    by: Annotated[By, Option(help="The requests to rank them by.")] = By.denied,
    watch: Annotated[
        bool, Option("--watch", help=f"Refresh every {_REFRESH_SECONDS} s until Ctrl-C.")
    ] = False,
) -> None:
    """Show the callers with the most denied requests in about the last ten minutes."""
    policy = file.load()
    report.warnings += switch_warnings(policy)
    with live_engine(policy) as engine:
        read = partial(_busiest, engine, count, by)
        report.findings = _store_facts(policy) | {"by": by.value, "callers": read()}
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(report, read)
            raise Exit
    report.say(_title(report.findings))
    report.table(*_ranking(report.findings))


def _busiest(engine: Engine, count: int, by: By) -> list[Facts]:
    return [
        {"caller": name_of(x.caller, engine.policy), "allowed": x.allowed, "denied": x.denied}
        for x in run_blocking(engine.started().activity.top(BLOCKING, count, by.value, insist=True))
    ]


def _watch(report: Report, read: Callable[[], list[Facts]]) -> None:
    """Endless. An outage is one more thing to watch, so it is shown and does not end it."""
    findings, is_redrawn = report.findings, sys.stdout.isatty() and not report.as_json
    with Live(console=console(), auto_refresh=False) if is_redrawn else nullcontext() as live:
        while True:
            frame = Report()
            status = f"error: {report.errors[0]}" if report.errors else _title(findings)
            frame.say(f"{time.strftime('%H:%M:%S')}  {status}")
            for warning in report.warnings:
                frame.say(f"warning: {warning}")
            frame.table(*_ranking(findings))
            if report.as_json:
                print(json.dumps(report.whole()), flush=True)
            elif live:
                live.update(Group(*frame.text), refresh=True)
            else:
                frame.say()
                frame.print()
            time.sleep(_REFRESH_SECONDS)
            try:
                findings["callers"], report.errors = read(), []
            except StoreError as error:
                message = without_passwords(f"cannot use {findings['store']}: {error}")
                findings["callers"], report.errors = [], [message]


def _title(findings: Facts) -> str:
    return (
        f"{'Most' if findings['callers'] else 'No'} requests {findings['by']} in the last "
        f"{MINUTES} minutes, under the prefix {findings['prefix']}"
    )


def _ranking(findings: Facts) -> tuple[tuple[str, ...], list[list[str | int]]]:
    return ("Caller", "Allowed", "Denied"), [[*each.values()] for each in findings["callers"]]


def bans(report: Report, file: PolicyOptions) -> None:
    """List the bans in force, newest first."""
    policy, listed, rows = file.load(), [], []
    with live_engine(policy) as engine:
        for each in run_blocking(controls.bans_in_force(BLOCKING, engine, insist=True)):
            name, left = name_of(each.caller, policy), each.remaining
            listed.append({"caller": name, "remaining": left, "reason": each.reason})
            ends = "never" if left is None else f"in {spell_seconds(left)}"
            rows.append((name, ends, each.reason or ""))
    report.warnings += _switch_warnings(policy)
    if denied := policy.identity.deny_texts:
        report.notes.append(f"identity.deny also blocks {counted(len(denied), 'network')}")
    report.findings = _store_facts(policy) | {"bans": listed}
    report.say(f"{counted(len(listed), 'ban')} under the prefix {policy.store.prefix}")
    report.table(("Caller", "Ends", "Reason"), rows)


def ban(
    report: Report,
    options: CallerOptions,
    words: PolicyAndKey = None,
    duration: Annotated[
        str | None,
        Option("--for", metavar="DURATION", help="Such as 15m or '2 days'. Else no end."),
    ] = None,
    reason: Annotated[str | None, Option(metavar="TEXT", help="For the list of bans.")] = None,
) -> None:
    """Refuse a caller on every route that is not exempt."""
    subject = Subject(words, options)
    policy = subject.policy
    with as_misuse("--for: "):
        seconds = None if duration is None else parse_duration(duration) / SECOND
        controls.ban_duration(seconds)
    with _reach(subject) as (engine, caller), as_misuse():
        run_blocking(controls.ban(BLOCKING, engine, caller, seconds, reason))
    report.warnings += _switch_warnings(policy)
    if _is_in(policy.identity.allow, caller):
        report.warnings.append("the address is in identity.allow, so the ban has no effect")
    elif _is_in(policy.identity.trusted_proxies, caller):
        report.warnings.append(
            "the address is a trusted proxy's, and the ban stops no client behind it"
        )
    if subject.is_unlisted_id and not subject.has_accounts:
        report.warnings.append(
            f"the policy does not list {caller.id}, so it is taken for an id from the app's hooks; "
            f"for an authenticated user, ban user:{caller.id}"
        )
    label = name_of(caller, policy)
    report.findings = {"caller": label, "seconds": seconds, "reason": reason}
    length = "with no end" if seconds is None else f"for {spell_seconds(seconds)}"
    report.say(f"Banned {label} {length}; all workers follow within 2 s")


def unban(report: Report, options: CallerOptions, words: PolicyAndKey = None) -> None:
    """End a caller's ban, and forget their refusals and earlier bans."""
    subject = Subject(words, options)
    with _reach(subject) as (engine, caller):
        was_banned = run_blocking(controls.unban(BLOCKING, engine, caller))
    label = name_of(caller, subject.policy)
    if not was_banned:
        report.warnings.append(f"{label} had no ban; `bans` lists who has one")
    if _is_in(subject.policy.identity.deny, caller):
        report.warnings.append("the address is in identity.deny, so it is still refused")
    report.findings = {"caller": label, "was_banned": was_banned}
    done = "Unbanned" if was_banned else "Forgot the refusals of"
    report.say(f"{done} {label}; all workers follow within 2 s")


@contextmanager
def _reach(subject: Subject) -> Iterator[tuple[Engine, Caller]]:
    """The live store, and whom to ban. An API key stands for itself, and not for its customer."""
    subject.read_caller()
    if subject.is_unlisted_id:
        with as_misuse():  # such as a network
            subject.caller = controls.caller_of(subject.caller.id, subject.policy)
    # A wrong guess would leave an abuser free, or write an API key to the list of bans.
    id = subject.caller.id
    is_short_name = len(id) < _SHORTEST_API_KEY and key_safe(id) == id
    if subject.is_unlisted_id and not is_short_name and not subject.has_accounts:
        raise Misuse(
            "the policy does not list KEY, so say what it is: id:KEY for a caller from the app's "
            "hooks, user:KEY for an authenticated user, or --api-key with a key on standard input"
        )
    with live_engine(subject.policy, subject.app) as engine:
        if subject.is_unlisted_id:
            subject.ask_app(engine)
        yield engine, subject.caller


def _is_in(networks: Networks | None, caller: Caller) -> bool:
    address = parse_address(caller.id) if type(caller) is AddressCaller else None
    return networks is not None and address is not None and networks.holds(address.number)


def _switch_warnings(policy: Policy) -> list[str]:
    """A policy in shadow still enforces bans."""
    return [] if policy.enabled else switch_warnings(policy)
