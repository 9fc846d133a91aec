"""Compiling a rate string, a limit table or a list of them into `Limit`s."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.algorithms import ALGORITHMS, CONCURRENT, QUOTA, SLIDING_WINDOW
from ..core.errors import suggest
from ..core.limit import PER_CALLER, Limit
from ..core.units import COST, REQUESTS, SECOND
from .bans import with_ban_option
from .durability import durability_problem
from .model import Limits, NamedLimit, StoreSettings
from .numbers import apart_from_gcra_twins, with_numbers
from .problems import Problems, inside
from .quotas import check_quota_keys, with_quota_options
from .rates import is_unlimited, parse_duration
from .schema import MOST_LIMITS_IN_A_LIST, LimitTable

HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

_PERS = ("caller", "api_key", "ip", "all")
_CLIENT_CHOSEN = ("header", "query", "path")
# Units become keyword arguments beside these.
_TAKEN_WORDS = frozenset({"key", "n", "name", "self", "timeout"})


@dataclass
class LimitCompiler:
    problems: Problems
    plan_names: Collection[str]
    shadow_all: bool
    store: StoreSettings
    # Of all that it has compiled. An unlimited limit counts, as callers may have numbers for it.
    units: set[str] = field(default_factory=set)

    def plan(self, place: str, name: str, value: Any) -> Limits:
        return self._compile(place, name, value, in_plan=True).usual

    def named(self, place: str, name: str, value: Any) -> NamedLimit:
        return self._compile(place, name, value, in_plan=False)

    def _compile(self, place: str, name: str, value: Any, in_plan: bool) -> NamedLimit:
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
            return self._distinct(place, tuple(x for part in parts for x in part.on_plan(plan)))

        named = NamedLimit(on_plan(None), {p: on_plan(p) for part in parts for p in part.by_plan})
        for limit in named.variants():
            if problem := durability_problem(self.store, limit):
                self.problems.add(place, problem)
                break
        # Callers on different plans meet in a budget that is not each caller's own.
        shared = [limit for limit in named.variants() if limit.per != PER_CALLER]
        return NamedLimit(
            apart_from_gcra_twins(named.usual, shared),
            {plan: apart_from_gcra_twins(each, shared) for plan, each in named.by_plan.items()},
        )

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
        base = with_quota_options(base, table, place, self.problems)
        base = with_ban_option(base, table.ban, place, self.problems)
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
        return named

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
            for index, status in enumerate(table.refund_on)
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
            refund_on=frozenset().union(*statuses),
            refundable=table.refundable,
            max_wait=parse(inside(place, "max_wait"), parse_duration, table.max_wait, 0),
            shadow=table.shadow or self.shadow_all,
            in_plan=in_plan,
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
