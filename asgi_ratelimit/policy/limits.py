"""Compiling a plan, a named limit or a customer's own limits from their rates and tables."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final

from ..core.algorithms import ALGORITHMS, CONCURRENT, GCRA, QUOTA, SLIDING_WINDOW
from ..core.errors import suggest
from ..core.limit import PER_CALLER, Limit
from ..core.periods import YEAR
from ..core.units import COST, DAY, LONGEST_WAIT, REQUESTS, SECOND
from .model import (
    PER_ONE_ANCHOR,
    QUOTA_AMOUNTS,
    Limits,
    NamedLimit,
    StoreSettings,
    durability_problem,
    inheriting,
    quotas_in,
    with_stated,
)
from .rates import Rate, is_unlimited, parse_rates
from .schema import CLIENT_CHOSEN, LimitTable
from .tables import Place

# The keys that give a limit its number. Of several, the first counts.
MEASURES: Final = ("concurrent", "quota", "rate")
_QUOTA_KEYS: Final = frozenset({"timezone", "anchor", "alert_at", *QUOTA_AMOUNTS})
_NOT_WITH: Final = {
    "concurrent": {"rate", "quota", "burst", "algorithm", "unit", "refund_on"},
    "quota": {"rate"},
    "rate": set[str](),
}
_MOST_IN_A_LIST: Final = 32
_MOST_SLOTS: Final = 10_000


def is_amendment(value: Any) -> bool:
    """Whether a customer's limit only changes keys of a quota, as `{"overage": 500}` does."""
    keys = value.keys() - {"unit"} if isinstance(value, Mapping) else set()
    return bool(keys) and keys <= _QUOTA_KEYS


@dataclass(eq=False, repr=False)
class LimitCompiler:
    """Reports mistakes at their place, and carries on without the mistaken part."""

    plan_names: Collection[str]
    shadow_all: bool
    store: StoreSettings
    # Of all that it has compiled. An unlimited limit counts, as callers may have numbers for it.
    units: set[str] = field(default_factory=set)
    # For a customer's own limits: what the customer would have without them.
    replaced: NamedLimit | None = None

    def plan(self, at: Place, name: str, value: Any) -> Limits:
        return self.named(at, name, value, in_plan=True).usual

    def named(self, at: Place, name: str, value: Any, in_plan: bool = False) -> NamedLimit:
        replaced = self.replaced
        if replaced is not None and is_amendment(value):
            return _amended(at, LimitTable(value, at), replaced)
        items = [(at, value)]
        if isinstance(value, list):
            items = [(at[index], item) for index, item in enumerate(value)]
            if not 0 < len(items) <= _MOST_IN_A_LIST:
                at.report(f"list 1 to {_MOST_IN_A_LIST} limits, or 'unlimited'")
                return NamedLimit(())
        parts = []
        for place, item in items:
            if len(items) > 1 and isinstance(item, str) and is_unlimited(item):
                place.report("'unlimited' cannot stand beside limits; remove one")
            parts.append(self._item(place, name, item, in_plan))

        def on_plan(plan: str | None) -> Limits:
            limits = tuple(limit for part in parts for limit in part.on_plan(plan))
            _check_distinct(at, limits)
            if replaced is None:
                return limits
            return inheriting(limits, replaced.on_plan(plan) or replaced.variants())

        named = NamedLimit(on_plan(None), {p: on_plan(p) for part in parts for p in part.by_plan})
        has_bad_anchor = any(place["anchor"].is_spoiled for place, _ in items)
        for limit in named.variants():
            problem = None if has_bad_anchor else _missing_anchor(limit)
            if problem := problem or durability_problem(self.store, limit):
                at.report(problem)
                break
        # Callers on different plans meet in a budget that is not each caller's own.
        shared = [limit for limit in named.variants() if limit.per != PER_CALLER]
        return named.map(lambda limits: _apart_from_gcra_twins(limits, shared))

    def _item(self, at: Place, name: str, item: Any, in_plan: bool) -> NamedLimit:
        """One rate string or one table."""
        if not isinstance(item, dict | str | int | float):
            at.report("expected a rate such as '100/minute', a table or 'unlimited'")
            return NamedLimit(())
        is_table = isinstance(item, dict)
        item = item if isinstance(item, dict) else {"rate": str(item)}
        if item.keys().isdisjoint(MEASURES):
            at.report("has no rate; add one like rate = '100/minute'")
        table = LimitTable(item, at)
        given = vars(table)
        measure = next((each for each in MEASURES if each in given), "rate")
        for key in sorted(_NOT_WITH[measure] & given.keys()):
            at[key].report(f"does not go with {measure}; list two limits")
        _check_sharing(at, table, in_plan)
        for key, plans in (("plans", table.plans), ("fair", table.fair or {})):
            for plan in plans:
                if key == "plans" and in_plan:
                    at[key][plan].report("only a named limit can vary by plan; move it to [limits]")
                elif plan not in self.plan_names:
                    at[key][plan].report(f"unknown plan; {suggest(plan, self.plan_names)}")

        base = self._without_numbers(at, name, table, in_plan)
        usual: Limits = ()
        if measure in given:
            place, burst = at[measure] if is_table else at, table.burst
            usual = place.parse(_with_numbers, base, str(given[measure]), burst) or ()
        by_plan = {
            plan: at["plans"][plan].parse(_with_numbers, base, text) or ()
            for plan, text in ({} if in_plan else table.plans).items()
        }
        named = NamedLimit(usual, by_plan)
        _check_quota_keys(at, table, measure, list(named.variants()))
        return named

    def _without_numbers(self, at: Place, name: str, table: LimitTable, in_plan: bool) -> Limit:
        base = Limit(
            name=name,
            count=0,
            period=0,
            capacity=0,
            algorithm=ALGORITHMS[table.algorithm] if table.algorithm else SLIDING_WINDOW,
            has_default_algorithm=table.algorithm is None and table.concurrent is None,
            per=table.per,
            unit=table.unit or (COST if in_plan else REQUESTS),
            refund_on=table.refund_on,
            refundable=table.refundable,
            max_wait=table.max_wait,
            fair=None if table.fair is False else table.fair,
            ban=table.ban,
            shadow=table.shadow or self.shadow_all,
            in_plan=in_plan,
            stated=_stated(at, table, table.per),
        )
        self.units.add(base.unit)
        if table.concurrent is not None:
            return replace(base, algorithm=CONCURRENT, unit=REQUESTS, period=SECOND)
        return base if table.quota is None else replace(base, algorithm=QUOTA)


def _check_sharing(at: Place, table: LimitTable, in_plan: bool) -> None:
    """The keys that depend on who shares the budget."""
    per = table.per
    if in_plan and per.startswith(CLIENT_CHOSEN):
        at["per"].report(
            "clients choose this value, so they could escape the plan; use a named limit"
        )
    if table.ban and per not in (PER_CALLER, "api_key", "ip"):
        at["ban"].report(
            f"with per = {per!r:.60}, others can spend the budget and so get a caller "
            "banned; remove it, or use per = 'caller', 'api_key' or 'ip'"
        )
    if table.fair is False:
        return
    if per in (PER_CALLER, "api_key"):
        at["fair"].report(
            f"with per = {per!r}, nobody shares the budget; remove it, or give a per "
            "that several callers share, such as 'all' or 'caller.team'"
        )
    elif table.ban:
        at["fair"].report("its refusals count towards no ban; remove fair or ban")
    elif table.fair and in_plan:
        at["fair"].report("only a named limit has weights; write true, or use [limits]")


def _check_quota_keys(at: Place, table: LimitTable, measure: str, limits: list[Limit]) -> None:
    """The keys that would have no effect on the limits that the table gave."""
    quotas = quotas_in(limits)
    if limits and not quotas:
        for key in sorted(_QUOTA_KEYS & vars(table).keys()):
            at[key].report(
                f"only a quota has this; remove it, or write quota in place of {measure}"
            )
    if quotas and quotas == limits and table.algorithm:
        at["algorithm"].report("a quota has no algorithm; remove it")
    if quotas and table.fair is not False:
        at["fair"].report("a quota is not divided among callers; remove it, or use a rate")


def _check_distinct(at: Place, limits: Limits) -> None:
    seen: dict[str, Limit] = {}
    for limit in limits:
        if (twin := seen.setdefault(limit.budget, limit)) is not limit:
            at.report(
                f"{twin.rate} and {limit.rate} have the same unit, period, algorithm and "
                "per, so they would share one budget; keep the stricter"
            )


def _stated(at: Place, table: LimitTable, per: str) -> dict[str, Any]:
    """The keys of a quota that the table gives, as `with_stated` takes them."""
    stated = {key: value for key, value in vars(table).items() if key in _QUOTA_KEYS}
    stated.update(table.anchor or {})
    if "alert_at" in stated:
        stated["alert_at"] = tuple(sorted(set(table.alert_at)))
    if stated.get("anchor") and not per.startswith(PER_ONE_ANCHOR):
        at["anchor"].report(
            f"with per = {per!r}, callers with different anchors would move one another's "
            "period; give one date for everybody, or use per = 'caller' or 'caller.ATTR'"
        )
    return stated


def _amended(at: Place, table: LimitTable, replaced: NamedLimit) -> NamedLimit:
    """All of `replaced`, with the table's keys on the quota that they are meant for."""

    def in_unit(limits: Iterable[Limit]) -> list[Limit]:
        return [quota for quota in quotas_in(limits) if table.unit in (None, quota.unit)]

    def amend(limits: Limits) -> Limits:
        meant = [quota for quota in in_unit(limits) if quota.overage] or in_unit(limits)
        if len(meant) > 1:
            at.report(
                f"it could be for {' or '.join(quota.rate for quota in meant)}; give the "
                "quota's unit, or list all the limits in full"
            )
        return tuple(
            with_stated(x, {**x.stated, **_stated(at, table, x.per)}) if x in meant else x
            for x in limits
        )

    if not in_unit(replaced.variants()):
        at.report(
            f"there is no quota in {table.unit or 'any unit'} for it to change; add one like "
            "quota = '1000/month', or give the customer a plan that has one"
        )
    return replaced.map(amend)


def request_limits(name: str, text: str, **fields: Any) -> Limits:
    """From a rate string that has no table, such as a mark's. Raises ValueError."""
    base = Limit(name, 0, 0, 0, SLIDING_WINDOW, unit=REQUESTS, in_plan=False, **fields)
    return _with_numbers(replace(base, has_default_algorithm=True), text)


def _with_numbers(base: Limit, text: str, burst: int | None = None) -> Limits:
    """Copies of `base` with the rates, or the number of slots, that `text` gives."""
    if is_unlimited(text):
        return ()
    if base.algorithm.holds_slots:
        if not text.isdecimal() or len(text) > 9 or int(text) > _MOST_SLOTS:
            raise ValueError(f"expected a number of requests in flight, up to {_MOST_SLOTS:,}")
        return (replace(base, count=int(text), capacity=int(text)),)
    if base.algorithm.follows_calendar and re.fullmatch(r"[\d\s,._]*", text):
        raise ValueError("a quota needs an amount and a period; write one like '1000/month'")
    rates = parse_rates(text)
    if burst is not None and (len(rates) > 1 or rates[0].burst is not None):
        raise ValueError("the burst key goes with a single rate that has no burst of its own")
    limits = (_with_rate(base, rate, rate.burst if burst is None else burst) for rate in rates)
    return _apart_from_gcra_twins(tuple(limits))


def _apart_from_gcra_twins(limits: Limits, others: Iterable[Limit] = ()) -> Limits:
    """A plain rate takes over the `gcra` budget that an earlier release stored for it. It must
    not where that budget is in use, by a `gcra` limit among `limits` or `others`."""
    in_use = {limit.budget for limit in (*limits, *others) if limit.algorithm is GCRA}
    return tuple(
        replace(limit, has_default_algorithm=False)
        if in_use and replace(limit, algorithm=GCRA).budget in in_use
        else limit
        for limit in limits
    )


def _with_rate(base: Limit, rate: Rate, burst: int | None) -> Limit:
    if rate.needs_calendar or base.algorithm.follows_calendar:
        return _with_quota(base, rate, burst)
    if burst is not None:
        if base.has_default_algorithm:
            base = replace(base, algorithm=GCRA, has_default_algorithm=False)
        if not base.algorithm.has_burst:
            kind = base.algorithm.name.replace("_", " ")
            raise ValueError(f"a {kind} has no burst; remove it, or use algorithm 'gcra'")
        if not burst:
            raise ValueError("burst is the whole capacity, so 0 admits nothing; write 'burst 1'")
        if burst * rate.period > LONGEST_WAIT // 2 * rate.amount:
            raise ValueError(f"a burst of {burst} would never refill at this rate; lower it")
    return replace(base, count=rate.amount, period=rate.period, capacity=burst or rate.amount)


def _with_quota(base: Limit, rate: Rate, burst: int | None) -> Limit:
    if burst is not None:
        raise ValueError("a quota has no burst; remove it, and list a rate beside the quota")
    if rate.period % DAY:
        raise ValueError(
            "a quota is for one day, week, month or year, or for several, as in '1000/month'; for "
            "any other period, use rate"
        )
    quota = replace(
        base,
        algorithm=QUOTA,
        has_default_algorithm=False,
        count=rate.amount,
        capacity=rate.amount,
        period=rate.period,
        counts_days=not rate.needs_calendar,
    )
    return with_stated(quota, base.stated)


def _missing_anchor(limit: Limit) -> str | None:
    """What is wrong if nothing says when a long quota's periods begin."""
    if limit.anchor or not limit.needs_anchor:
        return None
    days = 365 if limit.period % YEAR == 0 else 30
    as_rate = "write rate" if limit.counts_days else f"write '{days} days' for each"
    return (
        f"a period of {limit.period_name} needs an anchor to count from; write {{ quota = "
        f"'{limit.count}/{limit.period_name}', anchor = 'caller.since' }}, or one date for "
        f"everybody such as anchor = '2025-01-01' (if you mean a rate, {as_rate})"
    )
