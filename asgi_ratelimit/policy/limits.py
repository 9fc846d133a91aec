"""Compiling a limit as a policy spells it, with its quota's calendar and its ban."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import MAXYEAR, MINYEAR
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from typing import Any, Final
from zoneinfo import available_timezones

from pydantic import TypeAdapter

from ..core.algorithms import ALGORITHMS, CONCURRENT, QUOTA, SLIDING_WINDOW
from ..core.errors import suggest
from ..core.limit import PER_CALLER, UNLIMITED, BanRule, Limit
from ..core.meter import WHOLE_SHARE
from ..core.periods import common_schedule
from ..core.units import COST, DAY, MAX_AMOUNT, REQUESTS, SECOND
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
from .numbers import apart_from_gcra_twins, missing_anchor, with_numbers
from .problems import Problems, inside
from .rates import is_unlimited, parse_count, parse_duration, parse_rates
from .schema import (
    LEAST_WEIGHT,
    MOST_ALERTS,
    MOST_BAN_DURATIONS,
    MOST_LIMITS_IN_A_LIST,
    MOST_WEIGHT,
    BanTable,
    Flag,
    LimitTable,
)

_LONGEST_PERIOD: Final = 30 * DAY
_OWN_BUDGETS: Final = (PER_CALLER, "api_key", "ip")
_EXAMPLE: Final = "ban = { after = '10/10 minutes', duration = '1 hour' }"

_QUOTA_KEYS = frozenset({"timezone", "anchor", "alert_at", *QUOTA_AMOUNTS})
# Stands in for a mistaken anchor, so that the lack of one is not reported too.
_ANY_ANCHOR: Final[Mapping[str, str | None]] = {"anchor": None, "fixed_anchor": "2025-01-01"}
_UTC_OFFSET = re.compile(
    r"(?:gmt|utc)?(?P<sign>[-+\u2212])(?P<hours>[0-9]{1,2}):?(?P<minutes>[0-9]{2})?"
)
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_PERS = ("caller", "api_key", "ip", "all")
_CLIENT_CHOSEN = ("header", "query", "path")
# Units become keyword arguments beside these.
_TAKEN_WORDS = frozenset({"expires", "id", "key", "n", "name", "self", "timeout"})


def with_ban_option(base: Limit, value: Any, place: str, problems: Problems) -> Limit:
    if value is None:
        return base
    place = inside(place, "ban")
    table = problems.table(place, BanTable, value)
    if base.per not in _OWN_BUDGETS:
        problems.add(
            place,
            f"with per = {base.per!r:.60}, others can spend the budget and so get a caller "
            "banned; remove it, or use per = 'caller', 'api_key' or 'ip'",
        )
    after_place, duration_place = inside(place, "after"), inside(place, "duration")
    for where, given in ((after_place, table.after), (duration_place, table.duration)):
        if not given and isinstance(value, Mapping):
            problems.add(where, f"is missing; write {_EXAMPLE}")
    if len(table.duration) > MOST_BAN_DURATIONS:
        problems.add(duration_place, f"list at most {MOST_BAN_DURATIONS} durations")
    durations = tuple(
        problems.parse(inside(duration_place, index), _parse_length, text, SECOND)
        for index, text in enumerate(table.duration[:MOST_BAN_DURATIONS])
    )
    after = table.after and problems.parse(after_place, _parse_after, table.after, None)
    return replace(base, ban=BanRule(*after, durations)) if after and durations else base


def _parse_after(text: str) -> tuple[int, int]:
    rate, *others = parse_rates(text)
    if others or rate.burst is not None or not rate.amount:
        raise ValueError(
            "expected one number of refusals, from 1, and their period; write one like "
            "'10/10 minutes'"
        )
    if rate.needs_calendar or rate.period > _LONGEST_PERIOD:
        raise ValueError("refusals are counted for at most '30 days'; write a shorter period")
    return rate.amount, rate.period


def _parse_length(text: str) -> int:
    if length := parse_duration(text):
        return length
    raise ValueError("a ban of 0 would stop nobody; write one like '15m'")


def _parse_weight(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and LEAST_WEIGHT <= float(value) <= MOST_WEIGHT:
            return float(value)
    raise ValueError(
        f"a weight is a number from {LEAST_WEIGHT} to {MOST_WEIGHT:,}, not {value!r:.60}; write "
        "one like 3, or leave the plan out to give it 1"
    )


def _parse_fair(value: Any) -> bool:
    try:
        return value is True or (value is not False and TypeAdapter(Flag).validate_python(value))
    except ValueError:
        raise ValueError(
            f"expected true, false or weights by plan such as {{ pro = 3 }}, not {value!r:.60}"
        ) from None


def _stated(table: LimitTable, per: str, place: str, problems: Problems) -> dict[str, Any]:
    """The keys of a quota that the table gives, as `with_stated` takes them."""
    given = table.model_fields_set
    stated: dict[str, Any] = {}
    for key, parser, otherwise in (
        ("timezone", _parse_timezone, "UTC"),
        ("overage", _parse_overage, (0, 0)),
        ("rollover", _parse_rollover, (0, 0)),
    ):
        if key in given:
            stated[key] = problems.parse(inside(place, key), parser, getattr(table, key), otherwise)
    if table.anchor is not None:
        where = inside(place, "anchor")
        stated |= problems.parse(where, _parse_anchor, table.anchor, _ANY_ANCHOR)
        if stated["anchor"] and not per.startswith(PER_ONE_ANCHOR):
            problems.add(
                where,
                f"with per = {per!r}, callers with different anchors would move one another's "
                "period; give one date for everybody, or use per = 'caller' or 'caller.ATTR'",
            )
    if "alert_at" in given:
        where = inside(place, "alert_at")
        if len(table.alert_at) > MOST_ALERTS:
            problems.add(where, f"list at most {MOST_ALERTS} shares")
        shares = {
            problems.parse(inside(where, index), _parse_alert, text, WHOLE_SHARE)
            for index, text in enumerate(table.alert_at[:MOST_ALERTS])
        }
        stated["alert_at"] = tuple(sorted(shares))
    return stated


def is_amendment(value: Any) -> bool:
    """Whether a customer's limit only changes keys of a quota, as `{"overage": 500}` does."""
    keys = value.keys() - {"unit"} if isinstance(value, Mapping) else set()
    return bool(keys) and keys <= _QUOTA_KEYS


def check_quota_keys(limits: Limits, table: LimitTable, place: str, problems: Problems) -> None:
    """Report the keys that would have no effect on the limits that the table gave."""
    quotas = sum(limit.algorithm.follows_calendar for limit in limits)
    if limits and not quotas:
        kind = "rate" if table.concurrent is None else "concurrent"
        for key in sorted(_QUOTA_KEYS & table.model_fields_set):
            problems.add(
                inside(place, key),
                f"only a quota has this; remove it, or write quota in place of {kind}",
            )
    elif limits and quotas == len(limits) and "algorithm" in table.model_fields_set:
        problems.add(inside(place, "algorithm"), "a quota has no algorithm; remove it")


def _parse_anchor(text: str) -> Mapping[str, str | None]:
    """The name of a caller's attribute, or else one time for everybody."""
    if match := re.fullmatch(r"(?i:caller)\.([\w-]+)", text):
        return {"anchor": match[1], "fixed_anchor": None}
    with suppress(ValueError):
        # Near the ends of the calendar, a time may not exist in every zone.
        if MINYEAR < common_schedule(DAY, 0, "UTC", None).anchored(text).anchor.year < MAXYEAR:
            return {"anchor": None, "fixed_anchor": text}
    raise ValueError(
        f"{text!r:.60} is neither a caller's attribute nor a date; write one like 'caller.since', "
        "and give each Caller a date under that name in attrs, or for everybody one like "
        "'2025-01-31' or '2025-01-31T09:00'"
    )


def _share_in(text: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]{1,2})?)\s?%", text)
    return int(Decimal(match[1]) * WHOLE_SHARE / 100) if match else None


def _parse_alert(text: str) -> int:
    if (share := _share_in(text)) and share <= WHOLE_SHARE:
        return share
    raise ValueError(f"{text!r:.60} is not a share from '0.01%' to '100%'; write one like '80%'")


def _parse_overage(text: str) -> tuple[int, int]:
    if is_unlimited(text):
        return UNLIMITED, 0
    return _number_and_share(text, "write one like 1000 or '20%', 'unlimited', or 0 for none")


def _parse_rollover(text: str) -> tuple[int, int]:
    fix = "write one like 1000 or '50%', '100%' for all that is unused, or 0 for none"
    number, share = _number_and_share(text, fix)
    if share > WHOLE_SHARE:
        raise ValueError(f"{text!r} is more than can be left unused; {fix}")
    return number, share


def _number_and_share(text: str, fix: str) -> tuple[int, int]:
    """The one that the text does not give is 0."""
    if (share := _share_in(text)) is not None:
        return 0, share
    with suppress(ValueError):
        return parse_count(text), 0
    cause = f"neither a share nor a whole number up to {MAX_AMOUNT:,}"
    raise ValueError(f"{text!r:.60} is {'negative' if text.startswith('-') else cause}; {fix}")


def _parse_timezone(text: str) -> str:
    name = text.lower().replace(" ", "_")
    if name == "utc":
        return "UTC"
    zones = _zones()
    if name in zones:
        return zones[name]
    if not zones:
        raise ValueError("this system has no time zone data; pip install tzdata")
    if offset := _UTC_OFFSET.fullmatch(text.lower().replace(" ", "")):
        raise ValueError(f"{text!r:.60} is an offset and not a time zone; {_offset_fix(offset)}")
    close = [zone for key, zone in zones.items() if key.endswith(f"/{name}")]
    # A name such as Etc/GMT+2 looks like many others, and means the opposite of what it says.
    places = [key for key in zones if not re.search("[0-9]", key)]
    close += [zones[key] for key in get_close_matches(name[:80], places, n=1, cutoff=0.75)]
    fix = f"did you mean {close[0]!r}?" if close else "write an IANA name like 'Europe/Paris'"
    raise ValueError(f"unknown time zone {text!r:.60}; {fix}")


def _offset_fix(offset: re.Match[str]) -> str:
    fix = "write an IANA name like 'Europe/Paris', which follows summer time"
    is_ahead, hours = offset["sign"] == "+", int(offset["hours"])
    fixed_zone = _zones().get(f"etc/gmt{'-' if is_ahead else '+'}{hours}")
    if fixed_zone is None or int(offset["minutes"] or 0):
        return fix
    return f"{fix}, or {fixed_zone!r} for that offset all year (the sign is reversed in such names)"


@cache
def _zones() -> dict[str, str]:
    """By their names in lower case. 'localtime' is left out, since it differs between hosts."""
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}


@dataclass
class LimitCompiler:
    problems: Problems
    plan_names: Collection[str]
    shadow_all: bool
    store: StoreSettings
    # Of all that it has compiled. An unlimited limit counts, as callers may have numbers for it.
    units: set[str] = field(default_factory=set)
    # For a customer's own limits: what the customer would have without them.
    replaced: NamedLimit | None = None

    def plan(self, place: str, name: str, value: Any) -> Limits:
        return self._compile(place, name, value, in_plan=True).usual

    def named(self, place: str, name: str, value: Any) -> NamedLimit:
        return self._compile(place, name, value, in_plan=False)

    def _compile(self, place: str, name: str, value: Any, in_plan: bool) -> NamedLimit:
        replaced = self.replaced
        if replaced is not None and is_amendment(value):
            return self._amended(place, self.problems.table(place, LimitTable, value), replaced)
        if not isinstance(value, list):
            items = [(place, value)]
        elif 0 < len(value) <= MOST_LIMITS_IN_A_LIST:
            items = [(inside(place, index), item) for index, item in enumerate(value)]
        else:
            self.problems.add(place, f"list 1 to {MOST_LIMITS_IN_A_LIST} limits, or 'unlimited'")
            items = []
        parts = []
        for where, item in items:
            if len(items) > 1 and isinstance(item, str) and is_unlimited(item):
                self.problems.add(where, "'unlimited' cannot stand beside limits; remove one")
            parts.append(self._item(where, name, item, in_plan))

        def on_plan(plan: str | None) -> Limits:
            limits = self._distinct(place, tuple(x for part in parts for x in part.on_plan(plan)))
            if replaced is None:
                return limits
            return inheriting(limits, replaced.on_plan(plan) or replaced.variants())

        named = NamedLimit(on_plan(None), {p: on_plan(p) for part in parts for p in part.by_plan})
        for limit in named.variants():
            if problem := missing_anchor(limit) or durability_problem(self.store, limit):
                self.problems.add(place, problem)
                break
        # Callers on different plans meet in a budget that is not each caller's own.
        shared = [limit for limit in named.variants() if limit.per != PER_CALLER]
        return NamedLimit(
            apart_from_gcra_twins(named.usual, shared),
            {plan: apart_from_gcra_twins(each, shared) for plan, each in named.by_plan.items()},
        )

    def _amended(self, place: str, table: LimitTable, replaced: NamedLimit) -> NamedLimit:
        """All of `replaced`, with the table's keys on the quota that they are meant for."""

        def in_unit(limits: Iterable[Limit]) -> list[Limit]:
            return [quota for quota in quotas_in(limits) if table.unit in (None, quota.unit)]

        def amend(limits: Limits) -> Limits:
            meant = [quota for quota in in_unit(limits) if quota.overage] or in_unit(limits)
            if len(meant) > 1:
                self.problems.add(
                    place,
                    f"it could be for {' or '.join(quota.rate for quota in meant)}; give the "
                    "quota's unit, or list all the limits in full",
                )
            return tuple(
                with_stated(x, {**x.stated, **_stated(table, x.per, place, self.problems)})
                if x in meant
                else x
                for x in limits
            )

        if not in_unit(replaced.variants()):
            self.problems.add(
                place,
                f"there is no quota in {table.unit or 'any unit'} for it to change; add one like "
                "quota = '1000/month', or give the customer a plan that has one",
            )
        return NamedLimit(amend(replaced.usual), {p: amend(x) for p, x in replaced.by_plan.items()})

    def _distinct(self, place: str, limits: Limits) -> Limits:
        seen: dict[str, Limit] = {}
        for limit in limits:
            if (twin := seen.setdefault(limit.budget, limit)) is not limit:
                self.problems.add(
                    place,
                    f"{twin.rate} and {limit.rate} have the same unit, period, algorithm and "
                    "per, so they would share one budget; keep the stricter",
                )
        return limits

    def _item(self, place: str, name: str, item: Any, in_plan: bool) -> NamedLimit:
        if isinstance(item, Mapping):
            table, rate_place = self.problems.table(place, LimitTable, item), inside(place, "rate")
        elif isinstance(item, str | int | float):
            table, rate_place = LimitTable(rate=str(item)), place
        else:
            self.problems.add(place, "expected a rate such as '100/minute', a table or 'unlimited'")
            return NamedLimit(())

        base = self._options(place, name, table, in_plan)
        self.units.add(base.unit)
        base = with_ban_option(base, table.ban, place, self.problems)
        base = self._with_fair(base, table, place)
        if table.concurrent is not None:
            clashing = table.model_fields_set & {
                "rate",
                "quota",
                "burst",
                "algorithm",
                "unit",
                "refund_on",
            }
            for key in sorted(clashing):
                self.problems.add(
                    inside(place, key), "does not go with concurrent; list two limits"
                )
            base = replace(base, algorithm=CONCURRENT, unit=REQUESTS, period=SECOND)
            usual = self._counted(inside(place, "concurrent"), base, str(table.concurrent), None)
        elif table.quota is not None:
            if table.rate is not None:
                self.problems.add(rate_place, "does not go with quota; list two limits")
            base = replace(base, algorithm=QUOTA)
            usual = self._counted(inside(place, "quota"), base, table.quota, table.burst)
        elif table.rate is not None:
            usual = self._counted(rate_place, base, table.rate, table.burst)
        else:
            if not {"rate", "quota", "concurrent"} & set(item):
                self.problems.add(place, "has no rate; add one like rate = '100/minute'")
            usual = ()

        by_plan = {}
        for plan, text in table.plans.items():
            where = inside(inside(place, "plans"), plan)
            if in_plan:
                self.problems.add(where, "only a named limit can vary by plan; move it to [limits]")
            elif plan not in self.plan_names:
                self.problems.add(where, f"unknown plan; {suggest(plan, self.plan_names)}")
            else:
                by_plan[plan] = self._counted(where, base, text, None)
        named = NamedLimit(usual, by_plan)
        check_quota_keys(tuple(named.variants()), table, place, self.problems)
        if table.fair and any(each.algorithm.follows_calendar for each in named.variants()):
            advice = "a quota is not divided among callers; remove it, or use a rate"
            self.problems.add(inside(place, "fair"), advice)
        return named

    def _with_fair(self, base: Limit, table: LimitTable, place: str) -> Limit:
        place, problems = inside(place, "fair"), self.problems
        given = table.fair if isinstance(table.fair, Mapping) else {}
        if given is not table.fair and not problems.parse(place, _parse_fair, table.fair, False):
            return base
        if base.per in (PER_CALLER, "api_key"):
            problems.add(
                place,
                f"with per = {base.per!r}, nobody shares the budget; remove it, or give a per "
                "that several callers share, such as 'all' or 'caller.team'",
            )
        elif base.ban is not None:
            problems.add(place, "its refusals count towards no ban; remove fair or ban")
        elif given and base.in_plan:
            problems.add(place, "only a named limit has weights; write true, or use [limits]")
        weights = {}
        for plan, value in given.items():
            if plan not in self.plan_names:
                problems.add(inside(place, plan), f"unknown plan; {suggest(plan, self.plan_names)}")
            weights[plan] = problems.parse(inside(place, plan), _parse_weight, value, 1.0)
        return replace(base, fair=weights)

    def _options(self, place: str, name: str, table: LimitTable, in_plan: bool) -> Limit:
        """Everything about the limit except its numbers."""
        parse = self.problems.parse
        per = parse(inside(place, "per"), _parse_per, table.per, "caller")
        if in_plan and per.startswith(_CLIENT_CHOSEN):
            self.problems.add(
                inside(place, "per"),
                "clients choose this value, so they could escape the plan; use a named limit",
            )
        unit = table.unit or (COST if in_plan else REQUESTS)
        statuses = [
            parse(inside(inside(place, "refund_on"), index), _parse_statuses, status, range(0))
            for index, status in enumerate(table.refund_on or ())
        ]
        return Limit(
            name=name,
            count=0,
            period=0,
            capacity=0,
            algorithm=ALGORITHMS[table.algorithm] if table.algorithm else SLIDING_WINDOW,
            has_default_algorithm=table.algorithm is None and table.concurrent is None,
            per=per,
            unit=parse(inside(place, "unit"), _parse_unit, unit, COST),
            refund_on=None if table.refund_on is None else frozenset().union(*statuses),
            refundable=table.refundable,
            max_wait=parse(inside(place, "max_wait"), parse_duration, table.max_wait, 0),
            shadow=table.shadow or self.shadow_all,
            in_plan=in_plan,
            stated=_stated(table, per, place, self.problems),
        )

    def _counted(self, place: str, base: Limit, text: str, burst: int | None) -> Limits:
        return self.problems.parse(place, lambda text: with_numbers(base, text, burst), text, ())


def _parse_per(text: str) -> str:
    if text.lower() in _PERS:
        return text.lower()
    if re.fullmatch(r"(?i:caller)\.[\w-]+", text):
        return "caller" + text[len("caller") :]
    kind, _, name = (part.strip() for part in text.partition(":"))
    kind = kind.lower()
    if kind in _CLIENT_CHOSEN and name and (kind != "header" or HEADER_NAME.fullmatch(name)):
        return f"{kind}:{name.lower() if kind == 'header' else name}"
    choices = (*_PERS, "caller.ATTR", "header:NAME", "query:NAME", "path:PARAM")
    raise ValueError(f"unknown value {text!r:.60}; {suggest(text, choices)}")


def _parse_unit(text: str) -> str:
    if text.lower() in (COST, REQUESTS):
        return text.lower()
    if text.lower() in ("costs", "request"):
        raise ValueError(f"{text!r} would be a unit of your own; {suggest(text, (COST, REQUESTS))}")
    if not re.fullmatch(r"[A-Za-z]\w{0,39}", text, re.ASCII) or text in _TAKEN_WORDS:
        raise ValueError(f"{text!r:.60} cannot be a unit; use one plain word, such as 'tokens'")
    return text


def _parse_statuses(text: str) -> range:
    if re.fullmatch(r"[1-5]xx", text.lower()):
        return range(int(text[0]) * 100, int(text[0]) * 100 + 100)
    if re.fullmatch(r"[1-5][0-9][0-9]", text):
        return range(int(text), int(text) + 1)
    raise ValueError(f"{text!r:.60} is not a status; write one like 302 or '2xx'")
