"""`reset`: forgetting what one caller has spent."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import typer

from ..admission.engine import Engine
from ..calls.accounts import forget, peek_at
from ..calls.budgets import Budgets
from ..core.caller import EVERYONE
from ..core.decision import details_of
from ..core.errors import ConfigError
from ..core.limit import PER_ALL, PER_CALLER, Limit
from ..policy.model import Limits
from ..runtime.io import BLOCKING, run_blocking
from ..stores.contract import StoreError
from .account import OwnLimitTexts, read_account
from .advice import some_of
from .arguments import AsJson, PolicyPath, PrefixOverride, StoreOverride, load_for_name
from .bans import ban_warnings
from .connection import live_engine
from .failures import Misuse
from .output import Remarks, conclude, say
from .owner import Address, ByApiKey, Key, Owner, User, choose_literal_owner, choose_owner


def reset(
    path: PolicyPath,
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="A plan or a named limit. Left out with --all."),
    ] = None,
    key: Key = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Under every plan and named limit, in place of NAME.")
    ] = False,
    ip: Address = None,
    user: User = None,
    by_api_key: ByApiKey = False,
    limits: OwnLimitTexts = None,
    store: StoreOverride = None,
    prefix: PrefixOverride = None,
    as_json: AsJson = False,
) -> None:
    """Forget what one caller has spent, under one name or under all."""
    if everything:
        if key is not None:
            raise Misuse("--all stands for every NAME, so give only the caller")
        name, key = None, name
    elif name is None:
        raise Misuse("give a plan or a named limit as NAME, or --all for all of one caller's")
    policy = load_for_name(path, store, prefix, name)
    account = read_account(policy, None, limits)
    choose = choose_owner if everything else choose_literal_owner
    owner = choose(policy, name, key, ip, user, by_api_key, account)
    remarks = Remarks(notes=[*owner.notes()])
    with live_engine(policy) as engine:
        if name is None:
            _reset_all(engine, owner, remarks)
        else:
            _reset_one(engine, owner, name, remarks)
        remarks.warnings += ban_warnings(engine, owner)
    conclude({"name": name, "caller": owner.label}, _show, remarks, as_json=as_json)


def _reset_one(engine: Engine, owner: Owner, name: str, remarks: Remarks) -> None:
    budgets = owner.budgets(engine, name)
    limits = budgets.checklist.limits
    remarks.warnings += owner.mismatches(limits)
    if not _forget(engine, budgets, budgets.checklist.on_any_plan, remarks):
        remarks.warnings.append("nothing had been spent; check the caller, the name and the prefix")
    for limit in limits:
        if limit.algorithm.holds_slots:
            remarks.notes.append(f"the slots of {limit.rate} stay taken until their requests end")
        elif limit.per == PER_ALL and budgets.identity.who != EVERYONE:
            remarks.notes.append(
                f"everyone shares {limit.rate}, so it was left alone; to reset it, give the KEY all"
            )


def _reset_all(engine: Engine, owner: Owner, remarks: Remarks) -> None:
    """Only the caller's own budgets. One that a team or an address shares is others' too."""
    policy, had_spent = engine.policy, False
    shared: dict[str, None] = {}
    for name in (*policy.plans, *policy.limits):
        budgets = replace(owner.budgets(engine, name), values=None)
        limits = budgets.checklist.on_any_plan
        own = tuple(limit for limit in limits if _is_own(limit, budgets))
        shared |= {f"{name} (per {x.per})": None for x in limits if x not in own}
        had_spent |= _forget(engine, budgets, own, remarks)
    remarks.warnings += owner.mismatches(())
    if not had_spent:
        remarks.warnings.append("nothing had been spent; check the caller and the prefix")
    if shared:
        remarks.notes.append(
            f"budgets that are not this caller's alone stay as they are: {some_of(list(shared))}; "
            "reset those by name"
        )


def _is_own(limit: Limit, budgets: Budgets) -> bool:
    identity = budgets.identity
    return (
        limit.per == PER_CALLER
        or (limit.per == "ip" and identity.who.startswith("ip:"))
        or (limit.per == "api_key" and identity.key_digest is not None)
        or (limit.per == PER_ALL and identity.who == EVERYONE)
    )


def _forget(engine: Engine, budgets: Budgets, limits: Limits, remarks: Remarks) -> bool:
    """False if there was certainly nothing to forget."""
    had_spent = False
    for limit in limits:
        try:
            decision = run_blocking(peek_at(BLOCKING, budgets, (limit,)))
        except ConfigError:  # a native HotKV limit cannot say
            had_spent = True
            continue
        for verdict in details_of(decision).verdicts:
            granted = verdict.size - limit.capacity
            is_quota = limit.algorithm.follows_calendar
            had_spent |= bool(verdict.used or granted if is_quota else verdict.reset_after)
            if granted and (verdict.charge.who != EVERYONE or budgets.identity.who == EVERYONE):
                remarks.warnings.append(
                    f"top-ups of {granted:,} went with the usage; `grant` gives them back"
                )
    if limits and not run_blocking(forget(BLOCKING, budgets, limits)):
        raise StoreError("it did not take the reset; check that it accepts writes")
    return had_spent


def _show(answer: Mapping[str, Any]) -> None:
    say(f"Reset {answer['name'] or 'every limit'} for {answer['caller']}")
