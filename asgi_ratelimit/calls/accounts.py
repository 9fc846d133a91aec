"""A caller's account: reading it with `peek`, `usage` and `history`, and making entries in its
quotas' books with `grant` and `adjust`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from hashlib import sha256
from itertools import chain
from typing import Any, Final
from uuid import UUID

from ..admission.costs import custom_amounts
from ..admission.engine import Engine
from ..admission.work import request_in_reach
from ..core.address import parse_address
from ..core.algorithms.quota import open_books, schedule_of
from ..core.books import Books, Stored, entry_id
from ..core.caller import Caller, UserCaller, as_caller
from ..core.decision import Decision, Spend, Usage, make_decision, usages_of
from ..core.errors import ConfigError, StoreUnavailable
from ..core.limit import PER_ALL, PER_CALLER, Limit
from ..core.periods import UNKNOWN_SCHEDULE
from ..core.step import ANY_TICKET, Charge, Op, Outcome, QuotaVerdict
from ..core.units import BUILT_IN_UNITS, COST, MAX_AMOUNT, NEVER, checked_amount, whole_number
from ..identity.callers import Identity
from ..policy.model import Limits, quotas_in
from ..runtime.io import IO
from ..stores.contract import StoreError
from .budgets import (
    AMBIGUOUS_ID,
    NEEDS_CALLER,
    Budgets,
    Key,
    all_budgets,
    as_digest,
    budgets_of,
    charges_for_each,
    in_plans,
    is_in_use,
    key_is_a_value,
    known_caller,
    looks_like_a_key,
    namesakes,
    owner_of_key,
    spenders,
    through_account,
    with_spending,
)

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND: Final = timedelta(microseconds=1)


async def peek(io: IO, engine: Engine, name: str, key: Key) -> Decision:
    budgets = budgets_of(engine, name, await _whose_requests(io, engine, name, key))
    outcome = await peek_with_attempts(io, budgets)
    return make_decision(outcome, name, budgets.identity.caller, budgets.checklist.plan)


async def peek_with_attempts(io: IO, budgets: Budgets, limits: Limits = ()) -> Outcome:
    """`attempt` keeps a key's budget under a digest, so the tighter of the two is reported."""
    plain, secret = await budgets.peek(io, limits), budgets.as_secret()
    if all(secret.who(x.per) == budgets.who(x.per) for x in limits or budgets.checklist.limits):
        return plain
    tried = await secret.peek(io, limits)
    tries_left, left = (make_decision(x, None, None, None).remaining or 0 for x in (tried, plain))
    return tried if tries_left < left and any(map(is_in_use, tried.verdicts)) else plain


async def _whose_requests(io: IO, engine: Engine, name: str, key: Key) -> Key:
    """Under a named limit that routes use, a bare id is first taken for an account's."""
    policy = engine.policy
    if engine.hooks.account is not None and name in policy.limits:
        is_on_routes = name in _on_routes(engine, engine.started_identities().of(as_caller(key)))
        if is_on_routes and all(x.per.startswith(PER_CALLER) for x in policy.limits_named(name)):
            with suppress(ValueError):  # nobody has that id, so it is a direct call's key
                return await known_caller(io, engine, key) or key
    return await through_account(io, engine, name, key)


def _on_routes(engine: Engine, identity: Identity) -> set[str]:
    """The named limits that a customer's requests meet. A login's or a partner's is not one."""
    policy = engine.policy
    names = {name for _, rule in policy.rules.patterns for name in rule.limits}
    names.update(*(router.named_limits(policy) for router in list(engine.routers)))
    return names | engine.charged_names | set(identity.own.by_name if identity.own else ())


async def _candidates(
    io: IO, engine: Engine, key: Key
) -> tuple[list[Caller], dict[str, str] | None, bool]:
    """Those whom a key may mean, their `Budgets.values`, and whether their plan is known.

    Raises ValueError for a bare id whose plan and limits only the program's hooks know.
    """
    caller = await known_caller(io, engine, key)
    identities, hooks = engine.identities, engine.hooks
    policy = identities.policy
    if caller is not None:
        callers = [caller]
        if type(caller) is Caller and not identities.has_quotas:
            # Another process may have found that the id holds an API key.
            callers.append(as_digest(caller, policy))
        return callers, None if isinstance(key, Caller) else {"api_key": str(key)}, True
    id, limits = as_caller(key).id, in_plans(policy, with_imposed=False)
    varies = len(policy.plans) > 1 or any(x.anchor or x.per != PER_CALLER for x in limits)
    names_callers = hooks.identify or identities.seen.named_callers
    if parse_address(id) is None and (hooks.lookup or (names_callers and varies)):
        raise ValueError(NEEDS_CALLER.format("the plan and limits that your hooks give a caller"))
    return namesakes(id, policy), {"ip": id, "api_key": id}, False


async def usage(io: IO, engine: Engine, key: Key) -> list[Usage]:
    """Of whichever candidate has spent anything, or else of the first, all in one step.

    Raises ValueError if a bare id has spent under a plan that it is not known to be on.
    """
    callers, values, knows_plan = await _candidates(io, engine, key)
    policy = engine.policy
    listed = {
        caller: all_budgets(engine, identity, _on_routes(engine, identity), values).for_usage()
        for caller, identity in zip(callers, map(engine.identities.of, callers), strict=True)
    }
    on_any_plan = [] if knows_plan else in_plans(policy, with_imposed=False)
    charges = [*chain(*listed.values()), *charges_for_each(callers, on_any_plan, policy)]
    if not charges or not engine.is_enabled:
        return []
    verdicts = (await engine.started().store.step(io, Op.PEEK, charges)).verdicts
    meant, *_ = with_spending(callers, verdicts, policy) or callers
    who, shown = policy.who(meant), listed[meant]
    spent = {x.charge.limit.budget for x in verdicts if is_in_use(x) and x.charge.who == who}
    if spent - {charge.limit.budget for charge in shown}:
        raise ValueError(NEEDS_CALLER.format("the plan that this caller has spent under"))
    return usages_of(x for x in verdicts if any(x.charge is each for each in shown))


# History


async def history(io: IO, engine: Engine, key: Key, since: object) -> list[Spend]:
    if not (since is None or isinstance(since, date)) or (
        isinstance(since, datetime) and since.utcoffset() is None
    ):
        raise ValueError(f"since must be a date, or a datetime with a time zone; not {since!r:.60}")
    callers, values, knows_plan = await _candidates(io, engine, key)
    found = {}
    for caller in callers:
        budgets = all_budgets(engine, engine.identities.of(caller), engine.policy.limits, values)
        if spends := await history_of(io, budgets, knows_plan=knows_plan):
            found[caller] = spends
    if len(found) > 1 and any(type(caller) is UserCaller for caller in found):
        raise ValueError(AMBIGUOUS_ID)
    return days_since(since, next(iter(found.values()), []))


async def history_of(io: IO, budgets: Budgets, *, knows_plan: bool) -> list[Spend]:
    """Raises StoreUnavailable, since nobody should invoice from a fallback's copy."""
    distinct: dict[tuple[str, str], Charge] = {}
    for each in (budgets, *budgets.of_each_key()):
        for charge in _quotas_on_any_plan(each, knows_plan):
            distinct.setdefault((charge.limit.budget, charge.who), charge)
    spends: list[Spend] = []
    closings = []
    for look in await _read_books(io, budgets.engine, Op.PEEK, list(distinct.values())):
        days = _days(look)
        if look.by_standby or (days and days[-1].closed):
            closings.append(_closing(look.charge, days))
        else:
            spends += days
    for verdict in await _read_books(io, budgets.engine, Op.POST, closings):
        spends += _days(verdict)
    # A day whose plan the books did not learn is named by its quota, such as 100/month.
    plans = {(x.rate, x.unit): x.name for x in chain(*budgets.policy.plans.values())}
    spends = [replace(x, name=plans.get((x.name, x.unit), x.name)) for x in spends]
    return sorted(spends, key=lambda each: (each.start, each.name, each.unit))


def days_since(since: date | None, spends: list[Spend]) -> list[Spend]:
    """A date is read in each quota's zone."""
    if since is None:
        return spends
    if isinstance(since, datetime):
        return [each for each in spends if each.end > since]
    return [each for each in spends if each.end > datetime.combine(since, time(), each.end.tzinfo)]


def _quotas_on_any_plan(budgets: Budgets, knows_plan: bool) -> list[Charge]:
    """Those in force, and then those that the caller may have had on another plan."""
    policy, checklist = budgets.policy, budgets.checklist
    override = policy.overrides.get(budgets.identity.who)
    others = [*(override.limits if override else ()), *in_plans(policy), *checklist.on_any_plan]
    in_force = budgets.charges(quotas_in(checklist.limits))
    charges = [x if knows_plan else _as_a_guess(x) for x in in_force]
    charges += (_as_a_guess(Charge(x, budgets.who(x.per))) for x in quotas_in(others))
    return [
        each
        for each in charges
        if budgets.caller_decides(per := each.limit.per) or (each.limit.in_plan and per != PER_ALL)
    ]


def _as_a_guess(charge: Charge) -> Charge:
    """So that reading a quota by another plan's calendar does not move its running period."""
    return replace(charge, schedule=replace(schedule_of(charge), id=UNKNOWN_SCHEDULE))


async def _read_books(io: IO, engine: Engine, op: Op, charges: list[Charge]) -> list[QuotaVerdict]:
    try:
        answers = (await engine.started().store.step(io, op, charges)).verdicts if charges else ()
        verdicts = [each for each in answers if isinstance(each, QuotaVerdict)]
        if len(verdicts) < len(charges):
            raise StoreError("it did not answer")
    except StoreError as error:
        raise StoreUnavailable(f"the store did not give the history: {error}. Try again") from None
    return verdicts


def _closing(charge: Charge, days: list[Spend]) -> Charge:
    """A posting with no entry. It stores the days that are over, so that nothing can reopen them.

    It also opens today, which must not be named after a plan that was only a guess.
    """
    if days and schedule_of(charge).id == UNKNOWN_SCHEDULE and charge.limit.in_plan:
        charge = replace(charge, limit=replace(charge.limit, name=days[-1].name))
    return replace(charge, entry=lambda books: None)


def _days(verdict: QuotaVerdict) -> list[Spend]:
    """Each id begins with a word, so that no spreadsheet reads it as a number."""
    charge, meter, limit = verdict.charge, verdict.meter, verdict.charge.limit
    now, zone = meter.ends_at - verdict.reset_after, schedule_of(charge).zone
    return [
        Spend(
            "day_" + sha256(f"{charge.who} {limit.budget} {day.start}".encode()).hexdigest()[:24],
            day.name,
            limit.unit,
            (_EPOCH + day.start * _MICROSECOND).astimezone(zone),
            (_EPOCH + day.end * _MICROSECOND).astimezone(zone),
            day.included,
            day.granted,
            day.overage,
            closed=day.end <= meter.day_start,
        )
        for day in open_books(charge, Stored(meter, verdict.books), now, meter.run).days()
    ]


# Grants and adjustments


@dataclass
class Entry:
    """A grant or an adjustment, as the program gave it. Only the store itself can make one."""

    amount: Any
    units: Mapping[str, Any]
    id: object
    expires: object = None
    is_grant: bool = False

    def __post_init__(self) -> None:
        self.noun, self.verb = ("grant", "top up") if self.is_grant else ("adjustment", "adjust")

    async def make(self, io: IO, engine: Engine, name: str, key: Key) -> None:
        budgets = budgets_of(engine, name, key)
        is_value = budgets.checklist.limits and key_is_a_value(budgets.checklist.on_any_plan)
        if budgets.values is not None and not is_value:
            budgets = await _owner_of_id(io, name, budgets)
        await self.post(io, budgets, self.charges(budgets))

    def charges(self, budgets: Budgets) -> list[Charge]:
        """A grant is for the longest quota in each unit. An adjustment is for every quota, since
        a charge would have reached them all."""
        if not (quotas := quotas_in(budgets.checklist.limits)):
            raise ConfigError(
                f"{budgets.checklist.name!r} has no quota for this caller, so there is nothing to "
                f"{self.verb}; give it one such as '1000/month', or pass a Caller with the plan or "
                "limits that have one"
            )
        if self.is_grant:
            # Of two that are as long, the one that can refuse, and then the caller's own.
            quotas.sort(key=lambda x: (x.period, not x.shadow, x.per != PER_ALL))
            quotas = list({limit.unit: limit for limit in quotas}.values())
        amounts = self._by_unit(budgets, quotas)
        charges = budgets.charges(quotas)
        return [replace(x, amount=n) for x in charges if (n := amounts.get(x.limit.unit))]

    async def post(self, io: IO, budgets: Budgets, charges: list[Charge]) -> list[int]:
        """Returns how much each quota's books took, which is nothing for an id that they know."""
        session, id = budgets.engine.started(), _entry_id(self.id)
        expires_at = _expiry_of(self.expires, budgets.engine.clock.epoch())
        taken = [0] * len(charges)
        if not charges:
            return taken

        def enter(position: int, books: Books) -> str | None:
            """The change is read in here, where the caller's own requests cannot blur it."""
            amount, problem = charges[position].amount, None
            credit, used = books.meter.credit, books.meter.used
            books.adopt()
            if self.is_grant:
                problem = books.grant(id, amount, expires_at)
                taken[position] = books.meter.credit - credit
            else:
                books.enter(id, amount)
                taken[position] = books.meter.used - used
            return problem

        postings = [replace(x, entry=partial(enter, i)) for i, x in enumerate(charges)]
        try:
            verdicts = (await session.store.step(io, Op.POST, postings)).verdicts
        except StoreError as error:
            raise StoreUnavailable(
                f"the store did not confirm the {self.noun}: {error}. Send it again with the same "
                "id"
            ) from None
        for verdict in verdicts:
            if isinstance(verdict, QuotaVerdict) and verdict.problem:
                raise ValueError(f"{verdict.charge.limit.name!r}: {verdict.problem}")
        if not self.is_grant:
            # To the alerts, a correction upwards is a charge that was admitted.
            pairs = zip(charges, verdicts, strict=True)
            up = [replace(v, charge=x, wait=0, ticket=ANY_TICKET) for x, v in pairs if x.amount > 0]
            request = around.request if (around := request_in_reach()) else None
            await session.alerts.after_step(
                io, (), Outcome(True, up), budgets.identity.caller, request
            )
        return taken

    def _by_unit(self, budgets: Budgets, quotas: Sequence[Limit]) -> dict[str, int]:
        checked = checked_amount if self.is_grant else _signed_amount
        counted = dict.fromkeys(limit.unit for limit in quotas).keys()
        if misplaced := BUILT_IN_UNITS & self.units.keys():
            raise ConfigError(f"give an amount in {min(misplaced)} as amount=N")
        known = custom_amounts(dict.fromkeys(self.units, 0), budgets.identity, budgets.policy)
        amounts = {unit: checked(self.units[unit], unit) for unit in known}
        if amount := checked(self.amount, "amount"):
            # A policy may call a unit of its own "amount", which no other keyword can then name.
            counted_in = BUILT_IN_UNITS & counted or {"amount"} & counted or {COST}
            amounts |= dict.fromkeys(counted_in, amount)
        if unknown := amounts.keys() - counted:
            name = budgets.checklist.name
            ways = dict.fromkeys("amount=N" if x in BUILT_IN_UNITS else f"{x}=N" for x in counted)
            raise ConfigError(f"{name!r} has no quota in {min(unknown)}; pass {' or '.join(ways)}")
        return amounts


async def _owner_of_id(io: IO, name: str, bare: Budgets) -> Budgets:
    """Raises ValueError where an entry for the bare id might reach nobody."""
    engine, policy, id = bare.engine, bare.policy, bare.identity.caller.id
    if (caller := await known_caller(io, engine, id)) is not None:
        return budgets_of(engine, name, caller)
    for quota in quotas_in(bare.checklist.limits):
        if unknown := await _what_an_id_lacks(io, name, bare, quota):
            raise ValueError(NEEDS_CALLER.format(unknown))
    if found := await spenders(io, engine, namesakes(id, policy), bare.checklist.on_any_plan):
        return bare if type(found[0]) is Caller else budgets_of(engine, name, found[0])
    if looks_like_a_key(id) and (owner := await owner_of_key(io, engine, id)):
        return budgets_of(engine, name, owner)
    is_for_requests = bool(engine.routers) and name in policy.plans
    if engine.identities.has_users or (is_for_requests and not engine.hooks.name_callers):
        raise ValueError(AMBIGUOUS_ID)
    return bare


async def _what_an_id_lacks(io: IO, name: str, bare: Budgets, quota: Limit) -> str | None:
    """An id lacks nothing if it is a value of the quota's `per` that somebody has spent under."""
    if quota.anchor:
        return f"the {quota.anchor!r} that its quota counts from"
    has_hooks, is_by_attribute = bare.engine.hooks.name_callers, quota.per.startswith("caller.")
    if is_by_attribute or (quota.stays_with_plan and has_hooks):
        verdicts = (await bare.peek(io, (quota,))).verdicts
        if quota.per not in (bare.values or ()) or not any(map(is_in_use, verdicts)):
            if is_by_attribute:
                return f"the {quota.per} that its quota is kept for"
            return f"their plan, or whether a rule imposes {name!r}"
    varies = name in bare.policy.limits and bare.policy.limits[name].by_plan
    return "the plan by which its quota varies" if varies and has_hooks else None


def _expiry_of(expires: object, now: int) -> int | None:
    """In Unix microseconds. None is the period's end."""
    if expires is None:
        return None
    if isinstance(expires, str) and expires == "never":
        return NEVER
    if isinstance(expires, timedelta):
        moment = now + expires // _MICROSECOND
    elif isinstance(expires, datetime) and expires.utcoffset() is not None:
        moment = (expires - _EPOCH) // _MICROSECOND
    else:
        raise ValueError(
            "expires must be a datetime with a time zone, a timedelta, 'never', or None for the "
            f"end of the period; not {expires!r:.60}"
        )
    if moment <= now:
        raise ValueError(f"expires must be in the future, and {expires} is not; give a later time")
    return min(moment, NEVER)


def _signed_amount(value: Any, unit: str) -> int:
    amount = whole_number(value)
    if amount is None or abs(amount) > MAX_AMOUNT:
        shown = f"{value!r:.40}" if amount is None else "a number that large"
        raise ValueError(
            f"{unit} must be a whole number from -{MAX_AMOUNT:,} to {MAX_AMOUNT:,}, not {shown}"
        )
    return amount


def _entry_id(id: object) -> int:
    if id is None:
        return 0
    plain = id if isinstance(id, str | int | UUID) else whole_number(id)
    if plain in (None, ""):
        raise ValueError(f"id must be text, a number or a UUID, or left out; not {id!r:.40}")
    return entry_id(str(plain))
