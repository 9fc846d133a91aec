"""Targets for what a policy is written in: its files, its values and its rates."""

import copy
import json
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from asgi_ratelimit import ConfigError, Limiter, RateLimitMiddleware
from asgi_ratelimit.core.units import DAY, MAX_AMOUNT, MILLISECOND, spell_period
from asgi_ratelimit.limiter import engine_of
from asgi_ratelimit.policy.rates import Rate, parse_duration, parse_rates
from asgi_ratelimit.testing import FakeClock

from .sites import LOGGED, Call, call_asgi, empty_asgi
from .target import STRETCH, Target, stretched, text_of, words

# A sound policy, with a setting of every kind.
POLICY: dict[str, Any] = {
    "prefix": "app",
    "store_timeout": "250ms",
    "on_store_error": "deny",
    "fallback_share": 0.5,
    "max_keys": 100,
    "headers": ["x-ratelimit", "ietf-12"],
    "default_plan": "free",
    "plans": {
        "free": "1/minute",
        "pro": ["9/s burst 2", {"rate": "50/day", "unit": "tokens"}, {"concurrent": 2}],
        "paid": {"quota": "9/month", "timezone": "Europe/Paris", "alert_at": ["80%"]},
    },
    "limits": {
        "probe": {"rate": "1/hour", "ban": {"after": "1/minute", "duration": ["15m", "1 day"]}},
        "login": {"rate": "1/15m", "algorithm": "sliding_window", "refund_on": ["3xx"]},
        "item": {"rate": "5/s", "burst": 1, "per": "path:id", "plans": {"pro": "unlimited"}},
    },
    "customers": {"acme": {"plan": "pro", "api_keys": ["k"], "override": "5/hour"}},
    "identity": {"trusted_proxies": ["10.0.0.0/8"], "api_key": ["bearer", "query:key"]},
    "routes": [
        {"match": "GET,POST /login", "limits": ["login"], "cost": {"tokens": 5}},
        {"match": "/items/{id:int}", "limits": "item", "cost": 2, "plan": "pro"},
        {"match": "/probe", "limits": "probe", "plan": "paid", "optional": True},
        {"match": ["/static/{path:path}"], "exempt": True},
    ],
}
# Building it imports the policy reader early enough for atheris to instrument it.
COMPILED_POLICY = engine_of(Limiter(POLICY, store="memory://")).policy
_POLICY_WORDS = words(
    r"""
    plans limits customers routes identity rate burst algorithm per unit refund_on refundable
    concurrent max_wait shadow plan api_keys override match cost exempt api_key api_key_plan
    user_plan trusted_proxies forwarded_header ipv6_prefix allow lookup_ttl lookup_timeout
    unknown_limit enabled reload max_waiters reset_header $schema token_bucket leaky_bucket
    quota timezone anchor alert_at ban after duration optional
    unlimited header: query: cookie: caller. sha256: unix ::/0 ${X} ${X:-1/s} $${ {a} {b:path}
    {c:float} {d:uuid} true false null [] {} "" -1 0 1e999 NaN 1000000000000 \ud800 \u0000 \n ²
    """
)

_CALLS = (
    *(Call(path) for path in (b"/", b"/login", b"/probe")),
    *(Call(path, query=b"key=k") for path in (b"/items/7", b"/")),
)


def _check_message(error: ConfigError) -> None:
    assert error.args and all(error.args), "a mistake has no message"
    str(error).encode()  # or it could not be printed


def _check_works(limiter: Limiter) -> None:
    """Every mistake is reported at load, so nothing may go wrong afterwards."""
    policy = engine_of(limiter).policy
    limits = [x for name in (*policy.plans, *policy.limits) for x in policy.limits_named(name)]
    for limit in limits:
        if not limit.algorithm.holds_slots:
            (rate,) = parse_rates(limit.rate)
            assert (rate.amount, rate.period) == (limit.count, limit.period), limit.rate
    if policy.reload or any(limit.max_wait for limit in limits):
        return  # these would start a thread, or sleep
    app = RateLimitMiddleware(empty_asgi, limiter)
    try:
        for call in 2 * _CALLS:
            assert call_asgi(app, call).status in (200, 429)
    finally:
        limiter.close()
    LOGGED.check()


# Whole policy files. The first byte chooses TOML, JSON or YAML.

_SUFFIXES = (".toml", ".json", ".yaml")
_TOML = b"""default_plan = "a"
[plans]
a = "30/minute"
b = ["9/s burst 2", { rate = "5/day", unit = "tokens" }, { concurrent = 0x2 }]
[limits]
c = { rate = "${X:-1/s}", per = "ip", refund_on = [302], plans = { b = "2/s" } }
[customers]
"881" = { plan = "b", api_keys = ["k"] }
[[routes]]
match = "GET /items/{id}"
limits = ["c"]
cost = 2
"""
_FILE_SEEDS = [
    b"\0" + _TOML,
    b"\0" + _TOML.decode().encode("utf-16"),
    b"\0plans.a = 0x1" + STRETCH,
    b"\1" + json.dumps(POLICY).encode(),
    b'\1{"plans": {"a": "1/s"}}',
    b'\1{"plans": {"\\ud83d\\ude00": "1/s"}, "\\ud83d\\ude00": "\\ud83d\\ude00"}',
    b"\2" + yaml.safe_dump(POLICY).encode(),
    b"\2limits:\n  a: &x {rate: 1/s}\n  b:\n    <<: *x\n    per: ip\n",
]
_FILE_WORDS = _POLICY_WORDS + words(
    r"0x 0b inf nan 1979-05-27 07:32:00 [[ ]] ''' &x *x <<: !!null !!set ~ --- %YAML \U0010ffff",
    *(b"\xef\xbb\xbf", b"\r\n", b"? ", b"- ", b": ", b" = ", b"\xc2\xa0", b"\t", b"//"),
)


def check_policy_files(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"policy{_SUFFIXES[sum(data[:1]) % len(_SUFFIXES)]}")
        path.write_bytes(stretched(data[1:]))
        try:
            limiter = Limiter.from_file(path, store="memory://", clock=FakeClock())
        except ConfigError as error:
            _check_message(error)
        else:
            _check_works(limiter)


# Edits to a sound policy, one `dotted.place=value` a line, which get past the file's syntax.

_OTHER_KINDS = ("null", "true", "-1", "1.5", "[[]]", '{"a": {}}')


def _edits(value: Any, place: str = "") -> Iterator[bytes]:
    if place:
        own = value if isinstance(value, str) else json.dumps(value)
        yield from (f"{place[1:]}={text}".encode() for text in (own, *_OTHER_KINDS))
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _edits(item, f"{place}.{key}")


_EDIT_SEEDS = list(_edits(POLICY))
_EDIT_WORDS = [*_POLICY_WORDS, b"\n", b"="]


def check_policy_values(data: bytes) -> None:
    policy = copy.deepcopy(POLICY)
    for line in text_of(data).split("\n"):
        place, _, text = line.partition("=")
        value = text
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
        with suppress(LookupError, TypeError, ValueError):
            _put(policy, place.split("."), value)
    try:
        limiter = Limiter(policy, store="memory://", clock=FakeClock())
    except ConfigError as error:
        _check_message(error)
    else:
        _check_works(limiter)


def _put(within: Any, keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        within = within[int(key) if isinstance(within, list) else key]
    within[int(keys[-1]) if isinstance(within, list) else keys[-1]] = value


# Rates and durations.

_RATE_SEEDS = [
    *(b"100/minute", b"10 per 2 hours", b"1,000/day burst 20", b"1_000/Day", b"10r/s", b"5/15m"),
    *(b"10/second; 100/hour", b"100/day, 10/minute", b"3 calls every 1.5 s", b"250ms", b"0"),
    *(b"1/second|5/minute", b"5 per5minutes", b"1000/month", b"0/y"),
    *(b"1/1.0ms", b"1/0.0015s", b"1/3660 days", b"1000000000000/s"),
]
_RATE_WORDS = words(
    "/ per every burst requests ms sec min hour day week month ; | : , . _ ' = 000 999999999999 "
    "\uff11 \uff0f \u0663 \xb2 \u2082 \xbd \u2460 \u2488 \u33b3 \u200b",
    b" per ",
    "\xa0".encode(),
)


def check_rates(data: bytes) -> None:
    text = text_of(data)
    rates: list[Rate] = []
    with suppress(ValueError):
        rates = parse_rates(text)
    for rate in rates:
        _check_rate(rate, text)
    try:
        duration = parse_duration(text)
    except ValueError:
        return
    assert not rates, "it is both a rate and a duration"
    assert 0 <= duration <= 3660 * DAY
    assert parse_duration(f"{duration // 1000}.{duration % 1000:03}0ms") == duration


def _check_rate(rate: Rate, text: str) -> None:
    assert 0 <= rate.amount <= MAX_AMOUNT and 0 <= (rate.burst or 0) <= MAX_AMOUNT
    assert rate.period > 0 and rate.period % MILLISECOND == 0
    burst = "" if rate.burst is None else f" burst {rate.burst}"
    in_fixed_units = f"{rate.amount}/{spell_period(rate.period)}{burst}"
    assert parse_rates(in_fixed_units) == [rate._replace(needs_calendar=False)]
    digits = "".join(str(unicodedata.decimal(each)) for each in re.findall(r"\d", text))
    assert str(rate.amount) in digits, f"nobody wrote the count {rate.amount}"


TARGETS = {
    "policy_files": Target(check_policy_files, _FILE_SEEDS, _FILE_WORDS),
    "policy_values": Target(check_policy_values, _EDIT_SEEDS, _EDIT_WORDS),
    "rates": Target(check_rates, _RATE_SEEDS, _RATE_WORDS),
}
