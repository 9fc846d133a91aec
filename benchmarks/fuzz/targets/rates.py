"""Rates and durations."""

import re
import unicodedata
from contextlib import suppress

from asgi_ratelimit.core.units import DAY, MAX_AMOUNT, MILLISECOND, spell_period
from asgi_ratelimit.policy.rates import Rate, parse_duration, parse_rates

from ..inputs import text_of, words

SEEDS = [
    *(b"100/minute", b"10 per 2 hours", b"1,000/day burst 20", b"1_000/Day", b"10r/s", b"5/15m"),
    *(b"10/second; 100/hour", b"100/day, 10/minute", b"3 calls every 1.5 s", b"250ms", b"0"),
    *(b"1/second|5/minute", b"5 per5minutes"),
    *(b"1/1.0ms", b"1/0.0015s", b"1/3660 days", b"1000000000000/s"),
]
WORDS = words(
    "/ per every burst requests ms sec min hour day week month ; | : , . _ ' = 000 999999999999 "
    "\uff11 \uff0f \u0663 \xb2 \u2082 \xbd \u2460 \u2488 \u33b3 \u200b",
    b" per ",
    "\xa0".encode(),
)


def check(data: bytes) -> None:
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
    assert parse_rates(f"{rate.amount}/{spell_period(rate.period)}{burst}") == [rate]
    digits = "".join(str(unicodedata.decimal(each)) for each in re.findall(r"\d", text))
    assert str(rate.amount) in digits, f"nobody wrote the count {rate.amount}"
