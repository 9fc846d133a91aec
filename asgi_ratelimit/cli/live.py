"""`peek`, `reset` and `stats`: the commands that work on the live store."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import typer

from ..admission import direct
from ..admission.subject import Subject
from ..core.caller import EVERYONE
from ..core.decision import details_of
from ..core.errors import ConfigError
from ..core.limit import PER_ALL, Limit
from ..core.units import NEVER, SECOND
from ..engine.engine import Engine
from ..policy.model import Policy
from ..policy.names import check_name
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from .advice import switch_warnings
from .arguments import AsJson, PolicyPath, PrefixOverride, StoreOverride, load_policy
from .connection import live_engine
from .failures import Misuse
from .output import Cell, Remarks, conclude, print_table, say
from .owner import choose_owner
from .redaction import is_listed_key
from .wording import limit_facts, spell_limit, spell_seconds

Name = Annotated[str, typer.Argument(metavar="NAME", help="A plan or a named limit.")]
Key = Annotated[
    str | None,
    typer.Argument(metavar="[KEY]", help="A caller's id, or the value of the limit's 'per'."),
]
Address = Annotated[
    str | None, typer.Option("--ip", metavar="ADDRESS", help="An address, in place of KEY.")
]
User = Annotated[
    str | None, typer.Option("--user", metavar="ID", help="An authenticated user, in place of KEY.")
]
ByApiKey = Annotated[
    bool, typer.Option("--api-key", help="Read an API key from standard input, in place of KEY.")
]


def peek(
    path: PolicyPath,
    name: Name,
    key: Key = None,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    plan: Annotated[
        str | None,
        typer.Option("--plan", metavar="PLAN", help="The caller's, for a limit that varies by it."),
    ] = None,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Show what a caller has left. Charges nothing."""
    policy = _load(path, store, prefix, name)
    owner = choose_owner(policy, name, key, ip, user, by_api_key)
    with live_engine(policy) as engine:
        subject = owner.subject(engine, name, plan)
        applicable = subject.scope.limits_for(subject.identity)
        remarks = Remarks(warnings=[*switch_warnings(policy), *owner.doubts(applicable.limits)])
        limits = [_look(engine, subject, limit, remarks) for limit in applicable.limits]
    if plan is None and name in policy.limits and policy.limits[name].by_plan:
        remarks.notes.append(
            f"{name!r} varies by plan, and this is for {applicable.plan!r}; "
            "for another, give --plan"
        )
    answer = {"name": name, "caller": owner.label, "plan": applicable.plan, "limits": limits}
    conclude(answer, _show_peek, remarks, as_json=as_json)


def reset(
    path: PolicyPath,
    name: Name,
    key: Key = None,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Forget what one caller has spent under one name."""
    policy = _load(path, store, prefix, name)
    owner = choose_owner(policy, name, key, ip, user, by_api_key)
    with live_engine(policy) as engine:
        subject = owner.subject(engine, name)
        was_unspent = _is_unspent(engine, subject)
        if not run_blocking(direct.forget(BLOCKING, engine, subject)):
            raise StoreError("it did not take the reset; check that it accepts writes")
    limits = subject.scope.limits_for(subject.identity).limits
    remarks = Remarks(warnings=list(owner.doubts(limits)))
    if was_unspent:
        remarks.warnings.append("nothing had been spent; check the caller, the name and the prefix")
    for limit in limits:
        if limit.algorithm.holds_slots:
            remarks.notes.append(f"the slots of {limit.rate} stay taken until their requests end")
        elif limit.per == PER_ALL and subject.identity.who != EVERYONE:
            remarks.notes.append(
                f"everyone shares {limit.rate}, so it was left alone; to reset it, give the KEY all"
            )
    answer = {"name": name, "caller": owner.label}
    conclude(answer, _show_reset, remarks, as_json=as_json)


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
    policy = _load(path, store, prefix, name)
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


def _load(path: str, store: str | None, prefix: str | None, name: str | None) -> Policy:
    policy = load_policy(path, store, prefix)
    if name and name not in (*policy.plans, *policy.limits) and is_listed_key(name, policy):
        raise Misuse("NAME is an API key; give a plan or a named limit first")
    try:
        if name is not None:
            check_name(policy, name)
    except ConfigError as error:
        raise Misuse(*error.args) from None
    return policy


def _look(engine: Engine, subject: Subject, limit: Limit, remarks: Remarks) -> dict[str, Any]:
    facts = limit_facts(limit) | dict.fromkeys(("remaining", "retry_after", "reset_after"))
    if limit.per == PER_ALL:  # whatever the KEY, show the budget that everyone shares
        subject = replace(subject, given=None)
    try:
        decision = run_blocking(direct.peek(BLOCKING, engine, subject, (limit,)))
    except ConfigError as error:  # a native HotKV limit: the others can still be shown
        remarks.errors += error.args
        return facts
    if decision.degraded:
        raise StoreError("it stopped answering")
    # The verdict, since a decision on a shadow limit hides the wait.
    [verdict] = details_of(decision).verdicts
    return facts | {
        "remaining": verdict.remaining,
        "retry_after": None if verdict.wait == NEVER else verdict.wait / SECOND,
        "reset_after": None if limit.algorithm.holds_slots else verdict.reset_after / SECOND,
    }


def _is_unspent(engine: Engine, subject: Subject) -> bool:
    try:
        return not any(
            run_blocking(direct.peek(BLOCKING, engine, subject, (limit,))).reset_after
            for limit in direct.limits_on_any_plan(subject)
        )
    except ConfigError:  # a native HotKV limit cannot say
        return False


def _show_peek(answer: Mapping[str, Any]) -> None:
    say(f"{answer['name']} for {answer['caller']}{'' if answer['limits'] else ' is unlimited'}")
    print_table(
        ("Limit", "Left", "Of", "Next request", "Full"),
        (
            (
                spell_limit(limit),
                limit["remaining"],
                limit["capacity"],
                "never" if not limit["capacity"] else _when(limit["retry_after"]),
                _when(limit["reset_after"]),
            )
            for limit in answer["limits"]
        ),
    )


def _when(seconds: float | None) -> Cell:
    if seconds is None:
        return None
    return f"in {spell_seconds(seconds)}" if seconds else "now"


def _show_reset(answer: Mapping[str, Any]) -> None:
    say(f"Reset {answer['name']} for {answer['caller']}")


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
