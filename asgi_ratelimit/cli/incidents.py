"""`top`: the callers with the most requests, once or as a live table."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import StrEnum
from functools import partial
from typing import Annotated, Any, Final

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from ..admission.engine import Engine
from ..calls import controls as manual_bans
from ..core.address import parse_address
from ..core.caller import AddressCaller, Caller, as_caller, escaped, key_safe, readable_name
from ..core.errors import StoreUnavailable
from ..core.units import SECOND
from ..fleet.ban_list import Ban
from ..policy.model import Policy
from ..policy.rates import parse_duration
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from ..stores.shared import MINUTES
from .arguments import AppFolder, AsJson, PolicyPath, PrefixOverride, StoreOverride, load_policy
from .callers import (
    Address,
    ByApiKey,
    LimiterName,
    Owner,
    PolicyAndKey,
    Source,
    User,
    as_known_to_app,
    name_of,
    only_key,
    read_caller,
    read_source,
)
from .check import switch_warnings
from .connection import live_engine
from .output import (
    Cell,
    Failure,
    Misuse,
    Remarks,
    conclude,
    console,
    counted,
    print_table,
    say,
    spell_seconds,
    table_of,
    without_passwords,
)

_REFRESH_SECONDS: Final = 2
_HEADINGS: Final = ("Caller", "Allowed", "Denied")


class By(StrEnum):
    denied = "denied"
    allowed = "allowed"


def top(
    path: PolicyPath,
    count: Annotated[
        int, typer.Option("-n", "--count", metavar="N", min=1, help="How many callers to show.")
    ] = 10,
    by: Annotated[By, typer.Option("--by", help="The requests to rank them by.")] = By.denied,
    watch: Annotated[
        bool, typer.Option("--watch", help=f"Refresh every {_REFRESH_SECONDS} s until Ctrl-C.")
    ] = False,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Show the callers with the most denied requests in about the last ten minutes."""
    policy = load_policy(path, store, prefix)
    remarks = Remarks(warnings=switch_warnings(policy))
    about = {"store": policy.store.url.shown, "prefix": policy.store.prefix, "by": by.value}
    with live_engine(policy) as engine:
        read = partial(_callers, engine, count, by)
        answer = about | {"callers": read()}
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(_updates({"ok": True, **answer, **vars(remarks)}, read), as_json)
            return
    conclude(answer, _show, remarks, as_json=as_json)


def _callers(engine: Engine, count: int, by: By) -> list[dict[str, Any]]:
    found = run_blocking(engine.start().activity.top(BLOCKING, count, by.value, insist=True))
    return [
        {
            "caller": readable_name(each.caller, engine.policy.who(each.caller)),
            "allowed": each.allowed,
            "denied": each.denied,
        }
        for each in found
    ]


def _updates(first: dict[str, Any], read: Callable[[], object]) -> Iterator[Mapping[str, Any]]:
    """Endless. An outage is one more thing to watch, so it is shown and does not end them."""
    yield first
    while True:
        time.sleep(_REFRESH_SECONDS)
        try:
            yield first | {"callers": read()}
        except StoreError as error:
            message = without_passwords(f"cannot use {first['store']}: {error}")
            yield first | {"ok": False, "callers": [], "errors": [message]}


def _watch(updates: Iterator[Mapping[str, Any]], as_json: bool) -> None:
    if as_json:
        for answer in updates:
            print(json.dumps(answer), flush=True)
    elif sys.stdout.isatty():
        with Live(console=console(), auto_refresh=False) as live:
            for answer in updates:
                lines = (Text(escaped(line)) for line in _status(answer))
                table = table_of(_HEADINGS, _rows(answer))
                live.update(Group(*lines, Text(), table), refresh=True)
    else:
        for answer in updates:
            for line in _status(answer):
                say(line)
            print_table(_HEADINGS, _rows(answer))
            say("")


def _status(answer: Mapping[str, Any]) -> list[str]:
    """The lines above a table that is being watched."""
    latest = f"error: {answer['errors'][0]}" if answer["errors"] else _title(answer)
    return [
        f"{time.strftime('%H:%M:%S')}  {latest}",
        *(f"warning: {x}" for x in answer["warnings"]),
    ]


def _show(answer: Mapping[str, Any]) -> None:
    say(_title(answer))
    print_table(_HEADINGS, _rows(answer))


def _title(answer: Mapping[str, Any]) -> str:
    return (
        f"{'Most' if answer['callers'] else 'No'} requests {answer['by']} in the last {MINUTES} "
        f"minutes, under the prefix {answer['prefix']}"
    )


def _rows(answer: Mapping[str, Any]) -> list[tuple[Cell, ...]]:
    return [(each["caller"], each["allowed"], each["denied"]) for each in answer["callers"]]


_SHORTEST_API_KEY = 12


def bans(
    path: PolicyPath,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """List the bans in force, newest first."""
    policy = load_policy(path, store, prefix)
    with live_engine(policy) as engine:
        found = run_blocking(manual_bans.bans_in_force(BLOCKING, engine, insist=True))
    remarks = Remarks(warnings=_switch_warnings(policy))
    if denied := policy.identity.deny_texts:
        remarks.notes.append(f"identity.deny also blocks {counted(len(denied), 'network')}")
    answer = {
        "store": policy.store.url.shown,
        "prefix": policy.store.prefix,
        "bans": [_facts(each, policy) for each in found],
    }
    conclude(answer, _show_bans, remarks, as_json=as_json)


def ban(
    words: PolicyAndKey = None,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    duration: Annotated[
        str | None,
        typer.Option("--for", metavar="DURATION", help="Such as 15m or '2 days'. Else no end."),
    ] = None,
    reason: Annotated[
        str | None, typer.Option("--reason", metavar="TEXT", help="For the list of bans.")
    ] = None,
    app: LimiterName = None,
    folder: AppFolder = ".",
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Refuse a caller on every route that is not exempt."""
    source, rest = read_source(words, app, folder, store, prefix)
    policy, key = source.policy, only_key(rest)
    owner = read_caller(policy, key, ip, user, by_api_key)
    try:
        seconds = None if duration is None else parse_duration(duration) / SECOND
        manual_bans.duration_of(seconds)
    except ValueError as error:
        raise Misuse(f"--for: {error}") from None
    with _reach(source, owner, key) as (engine, caller):
        label = name_of(caller, policy)
        try:
            run_blocking(manual_bans.ban(BLOCKING, engine, caller, seconds, reason))
        except ValueError as error:
            raise Misuse(str(error)) from None
        except StoreUnavailable as error:
            raise Failure(str(error)) from None
    remarks = Remarks(warnings=[*_switch_warnings(policy), *_why_no_effect(caller, policy)])
    if key == caller.id and _is_unlisted_id(caller, policy) and not source.has_accounts:
        remarks.warnings.append(
            f"the policy does not list {key}, so it is taken for an id from the app's hooks; "
            f"for an authenticated user, ban user:{key}"
        )
    answer = {"caller": label, "seconds": seconds, "reason": reason}
    conclude(answer, _show_ban, remarks, as_json=as_json)


def unban(
    words: PolicyAndKey = None,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    app: LimiterName = None,
    folder: AppFolder = ".",
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """End a caller's ban, and forget their refusals and earlier bans."""
    source, rest = read_source(words, app, folder, store, prefix)
    policy, key = source.policy, only_key(rest)
    owner = read_caller(policy, key, ip, user, by_api_key)
    with _reach(source, owner, key) as (engine, caller):
        label = name_of(caller, policy)
        try:
            was_banned = run_blocking(manual_bans.unban(BLOCKING, engine, caller))
        except StoreUnavailable as error:
            raise Failure(str(error)) from None
    remarks = Remarks()
    if not was_banned:
        remarks.warnings.append(f"{label} had no ban; `bans` lists who has one")
    number, deny = _number_of(caller), policy.identity.deny
    if number is not None and deny is not None and deny.holds(number):
        remarks.warnings.append("the address is in identity.deny, so it is still refused")
    conclude({"caller": label, "was_banned": was_banned}, _show_unban, remarks, as_json=as_json)


@contextmanager
def _reach(source: Source, owner: Owner, key: str | None) -> Iterator[tuple[Engine, Caller]]:
    """The live store, and whom to ban. An API key stands for itself, and not for its customer."""
    policy, is_bare = source.policy, key is not None and owner.typed_name is None
    try:
        caller = manual_bans.caller_of(key, policy) if key and is_bare else as_caller(owner.key)
    except ValueError as error:
        raise Misuse(str(error)) from None
    # A wrong guess would leave an abuser free, or write an API key to the list of bans.
    is_short_name = len(caller.id) < _SHORTEST_API_KEY and key_safe(caller.id) == caller.id
    is_guess = is_bare and _is_unlisted_id(caller, policy)
    if is_guess and not is_short_name and not source.has_accounts:
        raise Misuse(
            "the policy does not list KEY, so say what it is: id:KEY for a caller from the app's "
            "hooks, user:KEY for an authenticated user, or --api-key with a key on standard input"
        )
    with live_engine(policy, source.app) as engine:
        if is_guess and source.has_accounts:
            caller = as_caller(as_known_to_app(owner, engine, None).key)
        yield engine, caller


def _is_unlisted_id(caller: Caller, policy: Policy) -> bool:
    return type(caller) is Caller and policy.who(caller) not in policy.customers


def ban_warnings(engine: Engine, owner: Owner) -> list[str]:
    """For a command on a caller's budgets, which would otherwise show no cause for a refusal."""
    policy, who = engine.policy, owner.identity(engine).who
    in_force = run_blocking(manual_bans.bans_in_force(BLOCKING, engine))
    if any(policy.who(each.caller) == who for each in in_force):
        return ["this caller is banned, whatever they have left; `unban` ends that"]
    return []


def _why_no_effect(caller: Caller, policy: Policy) -> Iterator[str]:
    rules = policy.identity
    if (number := _number_of(caller)) is not None:
        if rules.allow is not None and rules.allow.holds(number):
            yield "the address is in identity.allow, so the ban has no effect"
        elif rules.trusted_proxies.holds(number):
            yield "the address is a trusted proxy's, and the ban stops no client behind it"


def _switch_warnings(policy: Policy) -> list[str]:
    """A policy in shadow still enforces bans."""
    return [] if policy.enabled else switch_warnings(policy)


def _number_of(caller: Caller) -> int | None:
    address = parse_address(caller.id) if type(caller) is AddressCaller else None
    return None if address is None else address.number


def _facts(ban: Ban, policy: Policy) -> dict[str, Any]:
    return {
        "caller": name_of(ban.caller, policy),
        "remaining": ban.remaining,
        "reason": ban.reason,
    }


def _show_bans(answer: Mapping[str, Any]) -> None:
    say(f"{counted(len(answer['bans']), 'ban')} under the prefix {answer['prefix']}")
    print_table(
        ("Caller", "Ends", "Reason"),
        (
            (
                each["caller"],
                "never" if each["remaining"] is None else f"in {spell_seconds(each['remaining'])}",
                each["reason"] or "",
            )
            for each in answer["bans"]
        ),
    )


def _show_ban(answer: Mapping[str, Any]) -> None:
    seconds = answer["seconds"]
    length = "with no end" if seconds is None else f"for {spell_seconds(seconds)}"
    say(f"Banned {answer['caller']} {length}; all workers follow within 2 s")


def _show_unban(answer: Mapping[str, Any]) -> None:
    done = "Unbanned" if answer["was_banned"] else "Forgot the refusals of"
    say(f"{done} {answer['caller']}; all workers follow within 2 s")
