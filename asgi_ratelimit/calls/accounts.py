"""`peek` and `usage`: looking at a caller's budgets, which changes nothing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from hashlib import sha256
from itertools import chain
from typing import Any, Final, NamedTuple
from uuid import UUID

from ..admission.costs import custom_amounts
from ..admission.engine import Engine
from ..core.address import parse_address
from ..core.algorithms.quota import open_books, schedule_of
from ..core.books import Books, Stored, entry_id
from ..core.caller import Caller, UserCaller, as_caller
from ..core.decision import Decision, Spend, Usage, details_of, make_decision, usages_of
from ..core.errors import ConfigError, StoreUnavailable
from ..core.limit import PER_ALL, PER_CALLER, Limit
from ..core.meter import Terms
from ..core.periods import UNKNOWN_SCHEDULE
from ..core.step import ANY_TICKET, NOTHING_COUNTED, Charge, Op, Outcome, QuotaVerdict
from ..core.units import (
    BUILT_IN_UNITS,
    COST,
    MAX_AMOUNT,
    NEVER,
    checked_amount,
    whole_number,
)
from ..identity.callers import Identity
from ..policy.checklist import LimitSet
from ..policy.model import Limits, Policy, quotas_in
from ..runtime.io import IO
from ..stores.contract import StoreError
from .budgets import (
    EITHER,
    NEEDS_CALLER,
    Budgets,
    Key,
    as_digest,
    budgets_of,
    follows_caller,
    in_plans,
    is_in_use,
    known_caller,
    looks_like_a_key,
    namesakes,
    owner_of_key,
    spenders,
    through_account,
    with_spending,
)


async def peek(io: IO, engine: Engine, name: str, key: Key) -> Decision:
    """`attempt` keeps a key's budget under a digest, so the tighter of the two is reported."""
    budgets = budgets_of(engine, name, await _whose_requests(io, engine, name, key))
    decision = await peek_at(io, budgets)
    if (secret := budgets.as_secret()).owners() == budgets.owners():
        return decision
    attempts = await peek_at(io, secret)
    has_tried = any(map(is_in_use, details_of(attempts).all_verdicts))
    is_tighter = (attempts.remaining or 0) < (decision.remaining or 0)
    return attempts if has_tried and is_tighter else decision


async def _whose_requests(io: IO, engine: Engine, name: str, key: Key) -> Key:
    """Under a named limit that routes use, a bare id is first taken for an account's."""
    policy = engine.policy
    if engine.hooks.account is not None and name in policy.limits:
        is_on_routes = name in _on_routes(engine, engine.started_identities().of(as_caller(key)))
        if is_on_routes and all(map(follows_caller, policy.limits_named(name))):
            with suppress(ValueError):  # nobody has that id, so it is a direct call's key
                return await known_caller(io, engine, key) or key
    return await through_account(io, engine, name, key)


async def peek_at(io: IO, budgets: Budgets, limits: Limits = ()) -> Decision:
    """Whether a cost of 1 would pass. Slots count only where there is nothing else."""
    engine, identity, checklist = budgets.engine, budgets.identity, budgets.checklist
    session = engine.started()
    limits = limits or checklist.charged or checklist.limits
    outcome = NOTHING_COUNTED
    if limits and engine.is_enabled:
        charges = budgets.charges(limits)
        paused = await session.pauses.refusal(io, identity, checklist, charges)
        outcome = paused or await session.store.step(io, Op.PEEK, charges)
        for limit in limits:
            if not session.backend.can_peek(limit):
                raise ConfigError(
                    f"{limit.name!r} uses HotKV's GCRA.LIMIT, which has no peek; set "
                    "refundable = true on it, to run it as a script"
                )
    return make_decision(outcome, checklist.name, identity.caller, checklist.plan)


async def usage(io: IO, engine: Engine, key: Key) -> list[Usage]:
    """Of whichever candidate has spent anything, or else of the first, all in one step.

    Raises ValueError if a bare id has spent under a plan that it is not known to be on.
    """
    callers, values, is_known = await candidates(io, engine, key)
    policy = engine.policy
    listed = {
        caller: _budgets(engine, identity, _on_routes(engine, identity), values)
        for caller, identity in zip(callers, map(engine.identities.of, callers), strict=True)
    }
    on_any_plan = [] if is_known else in_plans(policy, with_imposed=False)
    others = [Charge(x, policy.who(y)) for y in callers for x in on_any_plan if x.per == PER_CALLER]
    verdicts = (await _peek(io, engine, [*chain(*listed.values()), *others])).verdicts
    meant, *_ = with_spending(callers, verdicts, policy) or callers
    spent = {
        x.charge.limit.budget
        for x in verdicts
        if is_in_use(x) and x.charge.who == policy.who(meant)
    }
    if spent - {charge.limit.budget for charge in listed[meant]}:
        raise ValueError(NEEDS_CALLER.format("the plan that this caller has spent under"))
    return usages_of(x for x in verdicts if any(x.charge is each for each in listed[meant]))


class Candidates(NamedTuple):
    """Those whom a key may mean. What they have spent decides among them."""

    callers: Sequence[Caller]
    # As in `check`, a plain key stands in for what only a request could tell.
    values: Mapping[str, str] | None
    # Whether their plan is known, and not only taken to be the default.
    is_known: bool


async def candidates(io: IO, engine: Engine, key: Key) -> Candidates:
    """Raises ValueError for a bare id whose plan and limits only the program's hooks know."""
    caller = await known_caller(io, engine, key)
    identities, hooks = engine.identities, engine.hooks
    policy = identities.policy
    if caller is not None:
        callers = [caller]
        if type(caller) is Caller and not identities.has_quotas:
            # Another process may have found that the id holds an API key.
            callers.append(as_digest(caller, policy))
        return Candidates(callers, None if isinstance(key, Caller) else {"api_key": str(key)}, True)
    id, limits = as_caller(key).id, in_plans(policy, with_imposed=False)
    varies = len(policy.plans) > 1 or any(x.anchor or x.per != PER_CALLER for x in limits)
    names_callers = hooks.identify or identities.seen.named_callers
    if parse_address(id) is None and (hooks.lookup or (names_callers and varies)):
        raise ValueError(NEEDS_CALLER.format("the plan and limits that your hooks give a caller"))
    return Candidates(namesakes(id, policy), {"ip": id, "api_key": id}, False)


async def peek_at_all(
    io: IO,
    engine: Engine,
    identity: Identity,
    names: Collection[str],
    values: Mapping[str, str] | None = None,
) -> Outcome:
    """The limits of the caller's plan, and of these named limits those that are the caller's."""
    return await _peek(io, engine, _budgets(engine, identity, names, values))


def listed_keys(policy: Policy, identity: Identity) -> list[bytes]:
    """The digests of a customer's API keys in the policy, unless the identity names one key."""
    if identity.key_digest is not None or identity.who not in policy.customers:
        return []
    return [digest for digest, owner in policy.api_keys.items() if owner.id == identity.caller.id]


def _on_routes(engine: Engine, identity: Identity) -> set[str]:
    """The named limits that a customer's requests meet. A login's or a partner's is not one."""
    policy = engine.policy
    names = {name for _, rule in policy.rules.patterns for name in rule.limits}
    names.update(*(router.named_limits(policy) for router in list(engine.routers)))
    return names | engine.charged_names | set(identity.own.by_name if identity.own else ())


def all_budgets(
    engine: Engine, identity: Identity, names: Collection[str], values: Mapping[str, str] | None
) -> Budgets:
    """Under the caller's plan and these named limits at once."""
    policy = engine.policy
    limit_set = LimitSet(policy, tuple(x for name, x in policy.limits.items() if name in names))
    checklist = limit_set.checklist(identity.plan, identity.own)
    return Budgets(engine, policy, identity, checklist, values)


def _budgets(
    engine: Engine, identity: Identity, names: Collection[str], values: Mapping[str, str] | None
) -> list[Charge]:
    budgets = all_budgets(engine, identity, names, values)
    limits = budgets.checklist.limits
    return budgets.charges(tuple(x for x in limits if x.in_plan or budgets.caller_decides(x.per)))


async def _peek(io: IO, engine: Engine, charges: list[Charge]) -> Outcome:
    if not charges or not engine.is_enabled:
        return NOTHING_COUNTED
    return await engine.started().store.step(io, Op.PEEK, charges)


_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)


async def history(io: IO, engine: Engine, key: Key, since: object) -> list[Spend]:
    if not (since is None or isinstance(since, date)) or (
        isinstance(since, datetime) and since.utcoffset() is None
    ):
        raise ValueError(f"since must be a date, or a datetime with a time zone; not {since!r:.60}")
    callers, values, is_known = await candidates(io, engine, key)
    found = {}
    for caller in callers:
        budgets = all_budgets(engine, engine.identities.of(caller), engine.policy.limits, values)
        if spends := await history_of(io, budgets, knows_plan=is_known):
            found[caller] = spends
    if len(found) > 1 and any(type(caller) is UserCaller for caller in found):
        raise ValueError(EITHER)
    return days_since(since, next(iter(found.values()), []))


async def history_of(io: IO, budgets: Budgets, *, knows_plan: bool) -> list[Spend]:
    """Raises StoreUnavailable, since nobody should invoice from a fallback's copy."""
    identity, meant = budgets.identity, [budgets]
    for digest in listed_keys(budgets.policy, identity):
        meant.append(replace(budgets, identity=replace(identity, key_digest=digest), values=None))
    distinct: dict[tuple[str, str], Charge] = {}
    for charge in (x for each in meant for x in _quotas_of(each, knows_plan)):
        distinct.setdefault((charge.limit.budget, charge.who), charge)
    spends: list[Spend] = []
    to_post = []
    for look in await _step(io, budgets.engine, Op.PEEK, list(distinct.values())):
        days = _days(look)
        if look.by_standby or (days and days[-1].closed):
            to_post.append(_closing(look.charge, days))
        else:
            spends += days
    for verdict in await _step(io, budgets.engine, Op.POST, to_post):
        spends += _days(verdict)
    # A day whose plan the books did not learn is named by its quota, such as 100/month.
    plans = {
        (limit.rate, limit.unit): limit.name
        for limits in budgets.policy.plans.values()
        for limit in limits
    }
    spends = [replace(x, name=plans.get((x.name, x.unit), x.name)) for x in spends]
    return sorted(spends, key=lambda each: (each.start, each.name, each.unit))


def days_since(since: date | None, spends: list[Spend]) -> list[Spend]:
    """A date is read in each quota's zone."""
    if since is None:
        return spends
    if isinstance(since, datetime):
        return [each for each in spends if each.end > since]
    return [each for each in spends if each.end > datetime.combine(since, time(), each.end.tzinfo)]


def _quotas_of(budgets: Budgets, knows_plan: bool) -> list[Charge]:
    """Those in force, and those that the caller may have had on another plan."""
    policy, who = budgets.policy, budgets.identity.who
    override = policy.overrides.get(who)
    in_force = budgets.charges(tuple(quotas_in(budgets.checklist.limits)))
    others = [*(override.limits if override else ()), *in_plans(policy)]
    others += budgets.checklist.on_any_plan
    charges = [x if knows_plan else _as_a_guess(x) for x in in_force]
    charges += (_as_a_guess(Charge(x, budgets.who(x.per))) for x in quotas_in(others))
    return [
        each
        for each in charges
        if budgets.caller_decides(per := each.limit.per) or (each.limit.in_plan and per != PER_ALL)
    ]


def _as_a_guess(charge: Charge) -> Charge:
    """So that reading a quota by another plan's calendar does not move its running period."""
    return replace(charge, terms=Terms(replace(schedule_of(charge), id=UNKNOWN_SCHEDULE)))


async def _step(io: IO, engine: Engine, op: Op, charges: Sequence[Charge]) -> list[QuotaVerdict]:
    if not charges:
        return []
    try:
        outcome = await engine.started().store.step(io, op, charges)
        verdicts = [each for each in outcome.verdicts if isinstance(each, QuotaVerdict)]
        if len(verdicts) < len(charges):
            raise StoreError("it did not answer")
    except StoreError as error:
        raise StoreUnavailable(f"the store did not give the history: {error}. Try again") from None
    return verdicts


def _closing(charge: Charge, days: list[Spend]) -> Charge:
    """A posting that stores the days that are over, so that nothing can reopen them.

    It also opens today, which must not be named after a plan that was only a guess.
    """
    if days and schedule_of(charge).id == UNKNOWN_SCHEDULE and charge.limit.in_plan:
        charge = replace(charge, limit=replace(charge.limit, name=days[-1].name))
    return replace(charge, entry=_no_entry)


def _no_entry(books: Books) -> None:
    pass


def _id_of(charge: Charge, start: int) -> str:
    """It begins with a word, so that no spreadsheet reads it as a number."""
    return "day_" + sha256(f"{charge.who} {charge.limit.budget} {start}".encode()).hexdigest()[:24]


def _days(verdict: QuotaVerdict) -> list[Spend]:
    charge, meter = verdict.charge, verdict.meter
    now, zone = meter.ends_at - verdict.reset_after, schedule_of(charge).zone
    books = open_books(charge, Stored(meter, verdict.books), now, meter.run)
    return [
        Spend(
            _id_of(charge, day.start),
            day.name,
            charge.limit.unit,
            (_EPOCH + timedelta(microseconds=day.start)).astimezone(zone),
            (_EPOCH + timedelta(microseconds=day.end)).astimezone(zone),
            day.included,
            day.granted,
            day.overage,
            closed=day.end <= meter.day_start,
        )
        for day in books.days()
    ]


_EPOCH_of_entries: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND: Final = timedelta(microseconds=1)


async def grant(
    io: IO,
    engine: Engine,
    name: str,
    key: Key,
    amount: Any,
    id: object,
    expires: object,
    units: Mapping[str, Any],
) -> None:
    budgets = await _budgets_meant(io, engine, name, key)
    await send_top_ups(io, budgets, top_ups(budgets, amount, id, expires, units))


async def adjust(
    io: IO, engine: Engine, name: str, key: Key, amount: Any, id: object, units: Mapping[str, Any]
) -> None:
    budgets = await _budgets_meant(io, engine, name, key)
    await send_corrections(io, budgets, corrections(budgets, amount, id, units))


def top_ups(
    budgets: Budgets, amount: Any, id: object, expires: object, units: Mapping[str, Any]
) -> list[Charge]:
    """What to add to the longest quota in each unit."""
    quotas = sorted(_quotas(budgets, "top up"), key=_precedence)
    longest = tuple({limit.unit: limit for limit in quotas}.values())
    amounts = _by_unit(budgets, longest, amount, units, checked_amount)
    expires_at = _expiry_of(expires, budgets.engine.clock.epoch())
    entry = partial(_top_up, id=_id_of_of_entries(id), expires_at=expires_at)
    return _entries(budgets, longest, amounts, entry)


def corrections(
    budgets: Budgets, amount: Any, id: object, units: Mapping[str, Any]
) -> list[Charge]:
    """What to enter in every quota of each unit, since a charge would have reached them all."""
    quotas = _quotas(budgets, "adjust")
    amounts = _by_unit(budgets, quotas, amount, units, _signed_amount)
    return _entries(budgets, quotas, amounts, partial(_correct, id=_id_of_of_entries(id)))


async def send_top_ups(io: IO, budgets: Budgets, charges: list[Charge]) -> None:
    await _post(io, budgets.engine, charges, "grant")


async def send_corrections(io: IO, budgets: Budgets, charges: list[Charge]) -> None:
    outcome = await _post(io, budgets.engine, charges, "adjustment")
    # To the alerts, a correction upwards is a charge that was admitted.
    raised = [
        replace(verdict, charge=replace(charge, entry=None), wait=0, ticket=ANY_TICKET)
        for charge, verdict in zip(charges, outcome.verdicts, strict=True)
        if charge.amount > 0
    ]
    alerts, caller = budgets.engine.started().alerts, budgets.identity.caller
    await alerts.after_step(io, (), Outcome(True, raised), caller, None)


def _expiry_of(expires: object, now: int) -> int | None:
    """In Unix microseconds. None is the period's end."""
    if expires is None:
        return None
    if isinstance(expires, str) and expires == "never":
        return NEVER
    if isinstance(expires, timedelta):
        moment = now + expires // _MICROSECOND
    elif isinstance(expires, datetime) and expires.utcoffset() is not None:
        moment = (expires - _EPOCH_of_entries) // _MICROSECOND
    else:
        raise ValueError(
            "expires must be a datetime with a time zone, a timedelta, 'never', or None for the "
            f"end of the period; not {expires!r:.60}"
        )
    if moment <= now:
        raise ValueError(f"expires must be in the future, and {expires} is not; give a later time")
    return min(moment, NEVER)


async def _post(io: IO, engine: Engine, charges: list[Charge], what: str) -> Outcome:
    if not charges:
        return NOTHING_COUNTED
    try:
        outcome = await engine.started().store.step(io, Op.POST, charges)
    except StoreError as error:
        raise StoreUnavailable(
            f"the store did not confirm the {what}: {error}. Send it again with the same id"
        ) from None
    for verdict in outcome.verdicts:
        if isinstance(verdict, QuotaVerdict) and verdict.problem:
            raise ValueError(f"{verdict.charge.limit.name!r}: {verdict.problem}")
    return outcome


async def _budgets_meant(io: IO, engine: Engine, name: str, key: Key) -> Budgets:
    budgets = budgets_of(engine, name, key)
    checklist = budgets.checklist
    is_value = not any(map(follows_caller, checklist.on_any_plan))  # such as "all"
    if budgets.values is not None and not (is_value and checklist.limits):
        return await _owner_of_id(io, name, budgets)
    return budgets


async def _owner_of_id(io: IO, name: str, bare: Budgets) -> Budgets:
    """Raises ValueError where an entry for the bare id might reach nobody."""
    engine, policy, id = bare.engine, bare.policy, bare.identity.caller.id
    if (caller := await known_caller(io, engine, id)) is not None:
        return budgets_of(engine, name, caller)
    for limit in (each for each in bare.checklist.limits if each.algorithm.follows_calendar):
        if limit.anchor:
            raise ValueError(
                NEEDS_CALLER.format(f"the {limit.anchor!r} that its quota counts from")
            )
        if limit.per.startswith("caller.") and not await _is_in_use(io, bare, limit):
            raise ValueError(NEEDS_CALLER.format(f"the {limit.per} that its quota is kept for"))
        may_be_on_it = limit.stays_with_plan and engine.hooks.name_callers
        if may_be_on_it and not await _is_in_use(io, bare, limit):
            raise ValueError(NEEDS_CALLER.format(f"their plan, or whether a rule imposes {name!r}"))
        if name in policy.limits and policy.limits[name].by_plan and engine.hooks.name_callers:
            raise ValueError(NEEDS_CALLER.format("the plan by which its quota varies"))
    found = await spenders(io, engine, namesakes(id, policy), bare.checklist.on_any_plan)
    if found:
        return bare if type(found[0]) is Caller else budgets_of(engine, name, found[0])
    if looks_like_a_key(id) and (owner := await owner_of_key(io, engine, id)):
        return budgets_of(engine, name, owner)
    is_for_requests = bool(engine.routers) and name in policy.plans
    if engine.identities.has_users or (is_for_requests and not engine.hooks.name_callers):
        raise ValueError(EITHER)
    return bare


async def _is_in_use(io: IO, bare: Budgets, quota: Limit) -> bool:
    """Whether the id is a value of the quota's `per` that somebody has spent under."""
    decision = await peek_at(io, bare, (quota,))
    is_value = bare.values is not None and quota.per in bare.values
    return is_value and any(map(is_in_use, details_of(decision).all_verdicts))


def _quotas(budgets: Budgets, verb: str) -> Limits:
    if quotas := quotas_in(budgets.checklist.limits):
        return tuple(quotas)
    raise ConfigError(
        f"{budgets.checklist.name!r} has no quota for this caller, so there is nothing to {verb}; "
        "give it one such as '1000/month', or pass a Caller with the plan or limits that have one"
    )


def _by_unit(
    budgets: Budgets,
    quotas: Limits,
    amount: Any,
    units: Mapping[str, Any],
    checked: Callable[[Any, str], int],
) -> dict[str, int]:
    counted = dict.fromkeys(limit.unit for limit in quotas).keys()
    if misplaced := BUILT_IN_UNITS & units.keys():
        raise ConfigError(f"give an amount in {min(misplaced)} as amount=N")
    known = custom_amounts(dict.fromkeys(units, 0), budgets.identity, budgets.policy)
    amounts = {unit: checked(units[unit], unit) for unit in known}
    if amount := checked(amount, "amount"):
        # A policy may call a unit of its own "amount", which no other keyword can then name.
        counted_in = BUILT_IN_UNITS & counted or {"amount"} & counted or {COST}
        amounts |= dict.fromkeys(counted_in, amount)
    if unknown := amounts.keys() - counted:
        name = budgets.checklist.name
        ways = dict.fromkeys("amount=N" if x in BUILT_IN_UNITS else f"{x}=N" for x in counted)
        raise ConfigError(f"{name!r} has no quota in {min(unknown)}; pass {' or '.join(ways)}")
    return amounts


def _signed_amount(value: Any, unit: str) -> int:
    amount = whole_number(value)
    if amount is None or abs(amount) > MAX_AMOUNT:
        shown = f"{value!r:.40}" if amount is None else "a number that large"
        raise ValueError(
            f"{unit} must be a whole number from -{MAX_AMOUNT:,} to {MAX_AMOUNT:,}, not {shown}"
        )
    return amount


def _entries(
    budgets: Budgets, quotas: Limits, amounts: Mapping[str, int], entry: Callable[..., str | None]
) -> list[Charge]:
    return [
        replace(charge, amount=size, entry=partial(entry, amount=size))
        for charge in budgets.charges(quotas)
        if (size := amounts.get(charge.limit.unit))
    ]


def _precedence(quota: Limit) -> tuple[int, bool, bool]:
    """Of two that are as long, the one that can refuse, and then the caller's own."""
    return quota.period, not quota.shadow, quota.per != PER_ALL


def _top_up(books: Books, id: int, amount: int, expires_at: int | None) -> str | None:
    books.adopt()
    return books.grant(id, amount, expires_at)


def _correct(books: Books, id: int, amount: int) -> None:
    books.adopt()
    books.enter(id, amount)


def _id_of_of_entries(id: object) -> int:
    if id is None:
        return 0
    if not isinstance(id, str | int | UUID) and (number := whole_number(id)) is not None:
        id = number
    if not isinstance(id, str | int | UUID) or id == "":
        raise ValueError(f"id must be text, a number or a UUID, or left out; not {id!r:.40}")
    return entry_id(str(id))
