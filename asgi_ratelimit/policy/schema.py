"""The keys of a policy. Each is stated once: how it is read, what it means, and its default.

What depends on another key is checked later, in `limits.py` and `loading.py`.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import MAXYEAR, MINYEAR
from decimal import Decimal
from functools import cache
from math import nan
from typing import Any, Literal
from zoneinfo import available_timezones

from ..core.algorithms import ALGORITHMS
from ..core.errors import suggest
from ..core.limit import UNLIMITED, BanRule
from ..core.meter import WHOLE_SHARE
from ..core.periods import common_schedule
from ..core.units import COST, DAY, MAX_AMOUNT, REQUESTS, checked_amount
from .rates import is_unlimited, parse_count, parse_duration, parse_rates
from .tables import (
    FLAG,
    NULL,
    STRING,
    Kind,
    Place,
    Schema,
    Table,
    any_of,
    by_name,
    choice,
    key,
    listed,
    number_forms,
    read_flag,
    read_later,
    text,
    unexpected,
    whole,
)

HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
CLIENT_CHOSEN = ("header", "query", "path")

_PERS = ("caller", "api_key", "ip", "all")
# Units become keyword arguments beside these.
_TAKEN_WORDS = frozenset({"expires", "id", "key", "n", "name", "self", "timeout"})
_UTC_OFFSET = r"(?:gmt|utc)?(?P<sign>[-+\u2212])(?P<hours>[0-9]{1,2}):?(?P<minutes>[0-9]{2})?"
_LEAST_WEIGHT, _MOST_WEIGHT = 0.001, 1_000_000
# Of a quota's alerts, and of a ban's durations.
_MOST_LISTED = 20
_RATE_ALGORITHMS = [
    x for x, its in ALGORITHMS.items() if not (its.holds_slots or its.follows_calendar)
]


def _texts(parse: Callable[[str], Any] = str) -> Kind:
    return listed(text(parse))


def _few_texts(parse: Callable[[str], Any], noun: str) -> Kind:
    def read(value: Any, at: Place) -> Any:
        if isinstance(value, list) and len(value) > _MOST_LISTED:
            raise ValueError(f"list at most {_MOST_LISTED} {noun}")
        return _texts(parse).read(value, at)

    return Kind(read, _TEXTS.forms)


def _duration_above_zero(objection: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if length := parse_duration(text):
            return length
        raise ValueError(objection)

    return parse


def _as_float(value: Any) -> float:
    """NaN, which lies in no range, unless the value is a number."""
    with suppress(TypeError, ValueError, OverflowError):
        return nan if isinstance(value, bool) else float(value)
    return nan


_TEXT, _TEXTS = text(), _texts()
_WHOLE = whole(0, MAX_AMOUNT)
_TIMEOUT = text(_duration_above_zero("a time-out of 0 would always expire; write one like '250ms'"))


# A limit.


def _parse_per(text: str) -> str:
    if text.lower() in _PERS:
        return text.lower()
    if re.fullmatch(r"(?i:caller)\.[\w-]+", text):
        return "caller" + text[len("caller") :]
    kind, _, name = (part.strip() for part in text.partition(":"))
    kind = kind.lower()
    if kind in CLIENT_CHOSEN and name and (kind != "header" or HEADER_NAME.fullmatch(name)):
        return f"{kind}:{name.lower() if kind == 'header' else name}"
    choices = (*_PERS, "caller.ATTR", "header:NAME", "query:NAME", "path:PARAM")
    raise ValueError(f"unknown value {text!r:.60}; {suggest(text, choices)}")


def _parse_unit(text: str) -> str:
    if text.lower() in (COST, REQUESTS):
        return text.lower()
    if text.lower() in ("costs", "request"):
        raise ValueError(f"{text!r} would be a unit of your own; {suggest(text, (COST, REQUESTS))}")
    if text in _TAKEN_WORDS or (text and not re.fullmatch(r"[A-Za-z]\w{0,39}", text, re.ASCII)):
        raise ValueError(f"{text!r:.60} cannot be a unit; use one plain word, such as 'tokens'")
    return text


def _parse_statuses(text: str) -> range:
    if re.fullmatch(r"[1-5]xx", text.lower()):
        return range(int(text[0]) * 100, int(text[0]) * 100 + 100)
    if re.fullmatch(r"[1-5][0-9][0-9]", text):
        return range(int(text), int(text) + 1)
    raise ValueError(f"{text!r:.60} is not a status; write one like 302 or '2xx'")


def _read_refund_on(value: Any, at: Place) -> frozenset[int] | None:
    """An empty variable leaves the default, which is not the same as []."""
    return None if value == "" else frozenset().union(*_texts(_parse_statuses).read(value, at))


def _read_weight(value: Any, _: Place) -> float:
    if _LEAST_WEIGHT <= (weight := _as_float(value)) <= _MOST_WEIGHT:
        return weight
    raise ValueError(
        f"a weight is a number from {_LEAST_WEIGHT} to {_MOST_WEIGHT:,}, not {value!r:.60}; write "
        "one like 3, or leave the plan out to give it 1"
    )


_WEIGHTS = by_name(
    Kind(_read_weight, number_forms(maximum=_MOST_WEIGHT, minimum=_LEAST_WEIGHT, type="number"))
)


def _read_fair(value: Any, at: Place) -> Any:
    if isinstance(value, dict):
        return _WEIGHTS.read(value, at)
    return read_flag(value, at, "true, false or weights by plan such as { pro = 3 }") and {}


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
    fix = "write an IANA name like 'Europe/Paris'"
    if offset := re.fullmatch(_UTC_OFFSET, text.lower().replace(" ", "")):
        fix += ", which follows summer time"
        fixed = zones.get(f"etc/gmt{'-' if offset['sign'] == '+' else '+'}{int(offset['hours'])}")
        if fixed and not int(offset["minutes"] or 0):
            fix += f", or {fixed!r} for that offset all year (the sign is reversed in such names)"
        raise ValueError(f"{text!r:.60} is an offset and not a time zone; {fix}")
    from difflib import get_close_matches  # only a mistake should pay for this import

    close = [zone for zone in zones if zone.endswith(f"/{name}")]
    # A name such as Etc/GMT+2 looks like many others, and means the opposite of what it says.
    places = [zone for zone in zones if not re.search("[0-9]", zone)]
    if close := close or get_close_matches(name[:80], places, n=1, cutoff=0.75):
        fix = f"did you mean {zones[close[0]]!r}?"
    raise ValueError(f"unknown time zone {text!r:.60}; {fix}")


@cache
def _zones() -> dict[str, str]:
    """By their names in lower case. 'localtime' is left out, since it differs between hosts."""
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}


def _parse_after(text: str) -> tuple[int, int]:
    rate, *others = parse_rates(text)
    if others or rate.burst is not None or not rate.amount:
        raise ValueError(
            "expected one number of refusals, from 1, and their period; write one like "
            "'10/10 minutes'"
        )
    if rate.needs_calendar or rate.period > 30 * DAY:
        raise ValueError("refusals are counted for at most '30 days'; write a shorter period")
    return rate.amount, rate.period


_parse_ban_length = _duration_above_zero("a ban of 0 would stop nobody; write one like '15m'")


class BanTable(Table):
    """When a caller who keeps being refused is banned from every route, and for how long."""

    after: tuple[int, int] = key(
        text(_parse_after), "Refusals within a period, such as '10/10 minutes'.", ""
    )
    duration: list[int] = key(
        _few_texts(_parse_ban_length, "durations"),
        "Such as '1 hour', or a list: each further ban takes the next.",
        [],
    )


def _read_ban(value: Any, at: Place) -> BanRule | None:
    table, example = BanTable(value, at), "ban = { after = '10/10 minutes', duration = '1 hour' }"
    for name in table.known_keys if isinstance(value, dict) else ():
        if value.get(name) in (None, "", []):
            at[name].report(f"is missing; write {example}")
    return BanRule(*table.after, tuple(table.duration)) if table.after and table.duration else None


class LimitTable(Table):
    """One limit."""

    rate: str | None = key(_TEXT, "Such as '100/minute' or '5/15 minutes burst 2'.")
    quota: str | None = key(
        _TEXT,
        "In place of a rate: N/day, N/week, N/month or N/year; with an anchor also N/3 months, "
        "N/30 days and the like.",
    )
    timezone: str = key(
        text(_parse_timezone), "Of a quota's periods: an IANA name, such as 'Europe/Paris'.", "UTC"
    )
    anchor: Mapping[str, str | None] | None = key(
        text(_parse_anchor),
        "When a quota's periods count from: caller.ATTR, or one ISO date or time for everybody.",
    )
    alert_at: list[int] = key(
        _few_texts(_parse_alert, "shares"),
        "Shares of a quota, such as '80%', that call on_threshold.",
        [],
    )
    overage: tuple[int, int] = key(
        text(_parse_overage),
        "Admitted once a quota is spent: a number, a share such as '20%', or 'unlimited'.",
        "0",
    )
    rollover: tuple[int, int] = key(
        text(_parse_rollover),
        "The most of a quota's unused allowance that the next period gets: a number or a share.",
        "0",
    )
    burst: int | None = key(_WHOLE, "The whole capacity of a bucket; the rate's count by default.")
    algorithm: str | None = key(
        choice(*_RATE_ALGORITHMS, respell=lambda name: "_".join(name.replace("-", " ").split())),
        "By default sliding_window, or gcra for a rate with a burst.",
    )
    per: str = key(
        text(_parse_per),
        "caller, api_key, ip, all or caller.ATTR; in a named limit also header:NAME, "
        "query:NAME or path:PARAM.",
        "caller",
    )
    unit: str | None = key(
        text(_parse_unit), "cost (in a plan), requests (in a named limit) or your own word."
    )
    refund_on: frozenset[int] | None = key(
        Kind(_read_refund_on, _TEXTS.forms),
        "Statuses, such as 302 or '2xx', whose charge is given back. [] charges everything.",
    )
    refundable: bool = key(FLAG, "On HotKV: let attempt and set_cost give back to it.", False)
    concurrent: int | None = key(_WHOLE, "Requests in flight, in place of a rate.")
    max_wait: int = key(
        text(parse_duration), "Hold a request this long for its turn before refusing.", "0"
    )
    fair: dict[str, float] | Literal[False] = key(
        Kind(_read_fair, FLAG.forms + _WEIGHTS.forms),
        "Divide a shared budget among its callers: true, or weights by plan.",
        False,
    )
    shadow: bool = key(FLAG, "Decide, count and log, but never refuse.", False)
    ban: BanRule | None = key(
        Kind(_read_ban, [{"$ref": "#/$defs/BanTable"}]), "Ban a caller who keeps being refused."
    )
    plans: dict[str, str] = key(by_name(_TEXT), "Another rate for callers on these plans.", {})


# A rate is never a bare number.
_ONE_LIMIT = [STRING, {"$ref": "#/$defs/LimitTable"}]
_LIMITS = read_later(object, *_ONE_LIMIT, {"items": any_of(*_ONE_LIMIT), "type": "array"})


# The rest of a policy.


def _read_amount(value: Any, _: Place) -> int:
    with suppress(ValueError):  # the message below speaks of a cost
        value = parse_count(value) if isinstance(value, str) else value
    return checked_amount(value, "a cost")


_AMOUNT_FORMS = number_forms(type="integer")
_AMOUNTS = by_name(Kind(_read_amount, [*_AMOUNT_FORMS, NULL]))


def _read_cost(value: Any, at: Place) -> Any:
    return _AMOUNTS.read(value, at) if isinstance(value, dict) else {COST: _read_amount(value, at)}


def _parse_source(text: str) -> tuple[str, bytes]:
    kind, _, name = (part.strip() for part in text.partition(":"))
    kind = kind.lower()
    if kind == "bearer" and not name:
        return kind, b"authorization"
    if kind == "header" and HEADER_NAME.fullmatch(name):
        return kind, name.lower().encode()
    if kind in ("query", "cookie") and name:
        return kind, name.encode()
    raise ValueError(
        "expected where keys come from: header:NAME, bearer, query:NAME or cookie:NAME"
    )


def _parse_header(text: str) -> bytes:
    if not HEADER_NAME.fullmatch(text):
        raise ValueError("expected a header's name, such as 'Forwarded'")
    return text.lower().encode()


def _parse_prefix(text: str) -> str:
    if not re.fullmatch(r"[\w.:/-]{1,64}", text, re.ASCII):
        raise ValueError("use 1 to 64 letters, digits and any of _ . : / -")
    return text


def _read_share(value: Any, _: Place) -> float:
    if 0 < (share := _as_float(value)) <= 1:
        return share
    raise unexpected("a number greater than 0 and at most 1", value)


def _table_of(values: Schema | bool) -> Kind:
    return read_later(dict, {"additionalProperties": values, "type": "object"})


class CustomerTable(Table):
    """A caller whom the policy knows."""

    plan: str | None = key(_TEXT)
    api_keys: list[str] = key(_TEXTS, "Keys, or their digests as 'sha256:HEX'.", [])
    override: Any = key(_LIMITS, "Limits that replace the plan's.")
    attrs: dict[str, Any] | None = key(
        _table_of(True),
        "Values for caller.ATTR, such as { team = 'blue' }.",
    )


class RouteRuleTable(Table):
    """A route rule. The first match wins."""

    match: list[str] = key(_TEXTS, "Such as 'POST /export' or '/static/{path:path}'.", [])
    cost: dict[str, int] | None = key(
        Kind(_read_cost, _AMOUNT_FORMS + _AMOUNTS.forms),
        "A number, or amounts by unit.",
    )
    plan: str | None = key(_TEXT, "This plan instead of the caller's.")
    exempt: bool | None = key(FLAG, "Lift every limit.")
    limits: list[str] = key(_TEXTS, "Named limits that apply as well as the plan.", [])
    optional: bool = key(FLAG, "It may match no route, as in a policy that apps share.", False)


class IdentityTable(Table):
    """How to find who is calling."""

    api_key: list[tuple[str, bytes]] = key(
        _texts(_parse_source),
        "header:NAME, bearer, query:NAME or cookie:NAME.",
        ["header:X-API-Key", "bearer"],
    )
    api_key_plan: str | None = key(_TEXT, "Behind a gateway that verifies keys: any key's plan.")
    user_plan: str | None = key(_TEXT, "For authenticated users, and callers with no plan.")
    trusted_proxies: list[str] = key(
        _TEXTS, "Networks, or 'unix', whose forwarded header counts.", []
    )
    forwarded_header: bytes = key(text(_parse_header), default="X-Forwarded-For")
    ipv6_prefix: int = key(_WHOLE, "IPv6 addresses in one such network are one caller.", 64)
    allow: list[str] = key(_TEXTS, "Networks that are never limited.", [])
    deny: list[str] = key(_TEXTS, "Networks that get 403 on every route that is not exempt.", [])
    lookup_ttl: int = key(text(parse_duration), "How long an answer from lookup is kept.", "60s")
    lookup_timeout: int = key(_TIMEOUT, default="1s")
    unknown_limit: str = key(_TEXT, "Look-ups that find nobody, for each address.", "60/minute")


class PolicyFile(Table):
    """An asgi_ratelimit policy."""

    json_schema: str = key(_TEXT, "For editors.", "", alias="$schema")
    store: str = key(
        _TEXT,
        "A store URL. By default, files that this app's processes share; a quota needs another.",
        "",
    )
    prefix: str = key(text(_parse_prefix), "Separates apps that share a store.", "ratelimit")
    store_timeout: int = key(_TIMEOUT, default="250ms")
    on_store_error: str = key(choice("fallback", "allow", "deny"), default="fallback")
    fallback_share: float | None = key(
        Kind(_read_share, number_forms(exclusiveMinimum=0, maximum=1, type="number")),
        "Each host's part of a limit during an outage. By default the hosts work it out.",
    )
    max_keys: int = key(
        whole(1, 10_000_000), "The most budgets that an embedded store keeps.", 1_000_000
    )
    headers: list[str] = key(
        listed(choice("x-ratelimit", "ietf-12", "ietf-10")),
        "Header styles. [] leaves only Retry-After.",
        ["x-ratelimit"],
    )
    reset_header: str = key(choice("epoch", "seconds"), default="epoch")
    enabled: bool = key(FLAG, "The off switch.", True)
    shadow: bool = key(FLAG, "Shadow every limit.", False)
    reload: bool = key(FLAG, "Follow changes to this file.", False)
    max_waiters: int = key(_WHOLE, "Under WSGI, the requests that one process may hold.", 1)
    default_plan: str | None = key(_TEXT, "For callers known only by address.")
    plans: dict[str, Any] = key(
        _table_of(any_of(*_LIMITS.forms)), "A rate, table, list or 'unlimited' for each plan.", {}
    )
    limits: dict[str, Any] = key(
        _table_of(any_of(*_LIMITS.forms)), "Named limits, for routes and direct calls.", {}
    )
    customers: dict[str, Any] = key(_table_of(CustomerTable.as_json_schema()), "By caller id.", {})
    routes: list[Any] = key(
        read_later(list, {"items": RouteRuleTable.as_json_schema(), "type": "array"}),
        "Route rules.",
        [],
    )
    identity: Any = key(read_later(object, IdentityTable.as_json_schema()), default={})

    @classmethod
    def as_json_schema(cls) -> Schema:
        ban = BanTable.as_json_schema() | {"required": list(BanTable.known_keys)}
        shared = {"BanTable": ban, "LimitTable": LimitTable.as_json_schema()}
        about = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": cls.__name__}
        return about | super().as_json_schema() | {"$defs": shared}
