"""A limit's `ban` key."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Final

from ..core.limit import PER_CALLER, BanRule, Limit
from ..core.units import DAY, SECOND
from .problems import Problems, inside
from .rates import parse_duration, parse_rates
from .schema import MOST_BAN_DURATIONS, BanTable

_LONGEST_PERIOD: Final = 30 * DAY
_OWN_BUDGETS: Final = (PER_CALLER, "api_key", "ip")
_EXAMPLE: Final = "ban = { after = '10/10 minutes', duration = '1 hour' }"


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
