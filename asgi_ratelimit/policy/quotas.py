"""The keys that only a quota has: `timezone`, `anchor` and `alert_at`."""

import re
from dataclasses import replace
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from zoneinfo import available_timezones

from ..core.limit import PER_CALLER, Limit
from ..core.tally import WHOLE_SHARE
from .model import Limits
from .problems import Problems, inside
from .schema import MOST_ALERTS, LimitTable

_QUOTA_KEYS = frozenset({"timezone", "anchor", "alert_at"})
_UTC_OFFSET = re.compile(
    r"(?:gmt|utc)?(?P<sign>[-+\u2212])(?P<hours>[0-9]{1,2}):?(?P<minutes>[0-9]{2})?"
)


def with_quota_options(base: Limit, table: LimitTable, place: str, problems: Problems) -> Limit:
    if _QUOTA_KEYS.isdisjoint(table.model_fields_set):
        return base
    anchor = None
    if table.anchor is not None:
        anchor = problems.parse(inside(place, "anchor"), _parse_anchor, table.anchor, None)
    if anchor and not base.per.startswith((PER_CALLER, "api_key")):
        problems.add(
            inside(place, "anchor"),
            f"with per = {base.per!r}, callers with different anchors would move one another's "
            "period; remove it, or use per = 'caller' or 'caller.ATTR'",
        )
    alerts_place = inside(place, "alert_at")
    if len(table.alert_at) > MOST_ALERTS:
        problems.add(alerts_place, f"list at most {MOST_ALERTS} shares")
    shares = {
        problems.parse(inside(alerts_place, index), _parse_share, text, WHOLE_SHARE)
        for index, text in enumerate(table.alert_at[:MOST_ALERTS])
    }
    timezone = problems.parse(inside(place, "timezone"), _parse_timezone, table.timezone, "UTC")
    return replace(base, timezone=timezone, anchor=anchor, alert_at=tuple(sorted(shares)))


def check_quota_keys(limits: Limits, table: LimitTable, place: str, problems: Problems) -> None:
    """Report the keys that would have no effect on the limits that the table gave."""
    quotas = sum(limit.algorithm.follows_calendar for limit in limits)
    if limits and not quotas:
        for key in sorted(_QUOTA_KEYS & table.model_fields_set):
            problems.add(inside(place, key), "only a quota has this; write quota in place of rate")
    elif limits and quotas == len(limits) and "algorithm" in table.model_fields_set:
        problems.add(inside(place, "algorithm"), "a quota has no algorithm; remove it")


def _parse_anchor(text: str) -> str:
    if not (match := re.fullmatch(r"(?i:caller)\.([\w-]+)", text)):
        raise ValueError(
            f"{text!r:.60} is not a caller's attribute; write one like 'caller.since', and give "
            "each Caller a date under that name in attrs"
        )
    return match[1]


def _parse_share(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,2})?)\s?%", text)
    share = int(Decimal(match[1]) * WHOLE_SHARE / 100) if match else 0
    if not 0 < share <= WHOLE_SHARE:
        raise ValueError(
            f"{text!r:.60} is not a share from '0.01%' to '100%'; write one like '80%'"
        )
    return share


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
