"""How the commands put limits, costs and lengths of time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..core.algorithms import GCRA
from ..core.limit import PER_CALLER, BanRule, Limit
from ..core.periods import PERIOD_NAMES
from ..core.tally import WHOLE_SHARE
from ..core.units import BUILT_IN_UNITS, COST, SECOND, spell_period

BAN_HEADINGS = ("Ban by", "After refusals", "For")
_MOST_NETWORKS = 5


def limit_facts(limit: Limit) -> dict[str, Any]:
    return {
        "name": limit.name,
        "rate": limit.rate,
        "algorithm": limit.algorithm.name,
        "unit": limit.unit,
        "per": limit.per,
        "capacity": limit.capacity,
        "period": None if limit.algorithm.holds_slots else limit.period / SECOND,
        "max_wait": limit.max_wait / SECOND,
        "shadow": limit.shadow,
        "quota": _quota_facts(limit) if limit.algorithm.follows_calendar else None,
        "ban": _ban_facts(limit.ban) if limit.ban else None,
    }


def _ban_facts(rule: BanRule) -> dict[str, Any]:
    return {
        "after": f"{rule.refusals}/{spell_period(rule.period)}",
        "durations": [duration / SECOND for duration in rule.durations],
    }


def _quota_facts(limit: Limit) -> dict[str, Any]:
    return {
        "period": PERIOD_NAMES[limit.period],
        "timezone": limit.timezone,
        "anchor": limit.anchor and f"caller.{limit.anchor}",
        "alert_at": [share / WHOLE_SHARE for share in limit.alert_at],
    }


def spell_limit(facts: Mapping[str, Any], *, in_full: bool = True) -> str:
    """The rate, and whatever about the limit is not the default."""
    details = [
        facts["unit"] not in BUILT_IN_UNITS and facts["unit"],
        facts["period"] and facts["algorithm"] != GCRA.name and facts["algorithm"],
        *(_quota_details(facts["quota"]) if facts["quota"] and in_full else ()),
        facts["per"] != PER_CALLER and f"per {facts['per']}",
        facts["max_wait"] and f"waits {spell_seconds(facts['max_wait'])}",
        in_full and facts["ban"] and "bans",
        facts["shadow"] and "shadow",
    ]
    return ", ".join([facts["rate"], *(detail for detail in details if detail)])


def _quota_details(quota: Mapping[str, Any]) -> Iterator[str]:
    if quota["timezone"] != "UTC":
        yield quota["timezone"]
    if quota["anchor"]:
        yield f"from {quota['anchor']}"
    if quota["alert_at"]:
        yield "alerts at " + " ".join(map(spell_share, quota["alert_at"]))


def ban_rules(limits: Iterable[Mapping[str, Any]]) -> list[tuple[str, str, str]]:
    """The rows under BAN_HEADINGS, one for each distinct rule among these limits."""
    rows = (
        (x["name"], ban["after"], ", then ".join(map(spell_seconds, ban["durations"])))
        for x in limits
        if (ban := x["ban"])
    )
    return list(dict.fromkeys(rows))


def spell_denied(networks: Sequence[str]) -> str:
    more = f" and {len(networks) - _MOST_NETWORKS:,} more" if networks[_MOST_NETWORKS:] else ""
    return ", ".join(networks[:_MOST_NETWORKS]) + more


def spell_share(share: float) -> str:
    return f"{round(share * 100, 2):g}%"


def spell_costs(costs: Mapping[str, int | None]) -> str:
    """None stands for a function of the request."""
    return " + ".join(
        ("varying" if amount is None else f"{amount:,}") + ("" if unit == COST else f" {unit}")
        for unit, amount in costs.items()
    )


def spell_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 3):g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = zip((days, hours, minutes, rest), ("d", "h", "min", "s"), strict=True)
    return " ".join([f"{number} {unit}" for number, unit in parts if number][:2])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
