"""A limit in the terms of HotKV's commands, and their replies in ours. No I/O.

Whatever has to be rounded is rounded towards admitting less.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import Any

from ...core.limit import Limit
from ...core.step import ANY_TICKET, Charge, Verdict
from ...core.units import BUILT_IN_UNITS, LONGEST_WAIT, MILLISECOND, SECOND, ceil_div
from ..contract import StoreError, Totals
from ..redis.connection import Command
from ..redis.script import whole_numbers

_RATE_DIGITS = 15
# The algorithms that HotKV has under our names: its named limiters, each with the option that
# takes its rate, and GCRA. Any other algorithm is scripted.
NAMED_LIMITERS = {"sliding_window": None, "token_bucket": "REFILL", "leaky_bucket": "DRAIN"}
_NATIVE = {"gcra", *NAMED_LIMITERS}


def needs_script(limit: Limit) -> bool:
    """Native commands cannot be undone, cannot reserve, and know nothing of shares."""
    return (
        limit.needs_settling
        or limit.refundable
        or limit.fair is not None
        or limit.algorithm.name not in _NATIVE
        or limit.unit not in BUILT_IN_UNITS
    )


@dataclass(frozen=True, slots=True)
class Gcra:
    """`GCRA.LIMIT`: `capacity` requests each `period_ms`."""

    capacity: int
    period_ms: int

    def check(self, key: str, amount: int) -> Command:
        return ("GCRA.LIMIT", key, self.period_ms, self.capacity, *([amount] if amount > 1 else []))

    def verdict(self, reply: Any, charge: Charge) -> Verdict:
        amount = charge.amount or 1
        denied, _, remaining, retry_ms, reset_ms = whole_numbers(reply, 5)
        wait = _wait(retry_ms, amount * self.period_ms, self.capacity) if denied else 0
        remaining = min(max(0, remaining), self.capacity)
        reset_after = min(max(0, reset_ms) * MILLISECOND, LONGEST_WAIT)
        return Verdict(charge, wait, remaining, reset_after, 0 if denied else ANY_TICKET)


@lru_cache(maxsize=4096)
def as_gcra(limit: Limit) -> Gcra:
    capacity, count = limit.capacity, limit.count
    if not limit.algorithm.has_burst:
        # A window sees at most capacity + count - 1, so the two split the limit between them.
        capacity = ceil_div(limit.count, 2)
        count = limit.count + 1 - capacity
    return Gcra(capacity, ceil_div(capacity * limit.period, max(count, 1) * MILLISECOND))


@dataclass(frozen=True, slots=True)
class Named:
    """A limiter made by `RATELIMIT.CREATE`. Its numbers are fixed, so its name holds them."""

    name: str
    capacity: int
    window_ms: int
    is_window: bool
    create: Command

    def check(self, who: str, amount: int) -> Command:
        if not amount:
            return ("RATELIMIT.PEEK", self.name, who)
        return ("RATELIMIT.CHECK", self.name, who, "COST", amount)

    def is_own(self, reply: Any) -> bool:
        """Whether this limiter gave the reply. What a server that has lost it says is not known."""
        match reply:
            case [_, _, _, capacity, *_]:
                return bool(capacity == self.capacity)
        return False

    def verdict(self, reply: Any, charge: Charge) -> Verdict:
        amount = charge.amount or 1
        allowed, remaining, retry_ms, _, _ = whole_numbers(reply, 5)
        remaining = min(max(0, remaining), self.capacity)
        spent = self.capacity - remaining
        # The reply has no reset time, so this is the latest that it could be.
        reset_ms = (
            self.window_ms if self.is_window else ceil_div(spent * self.window_ms, self.capacity)
        )
        # A window may be an estimate, which can hold on to usage for two of its lengths.
        longest = 2 * self.capacity if self.is_window else amount
        wait = 0 if allowed else _wait(retry_ms, longest * self.window_ms, self.capacity)
        if self.is_window and retry_ms == self.window_ms:
            wait = min(wait, retry_ms * MILLISECOND)
        reset_after = max(wait, spent and reset_ms * MILLISECOND)
        return Verdict(charge, wait, remaining, reset_after, allowed and ANY_TICKET)


@lru_cache(maxsize=4096)
def as_named(limit: Limit, prefix: str) -> Named:
    algorithm = limit.algorithm.name
    window_ms = ceil_div(limit.capacity * limit.period, max(limit.count, 1) * MILLISECOND)
    name = f"{name_prefix(prefix)}{_plain(limit.budget)}:{limit.count}:{limit.capacity}"
    create: Command = ("RATELIMIT.CREATE", name, limit.capacity, window_ms, "ALGO", algorithm)
    if rate_option := NAMED_LIMITERS[algorithm]:
        create += (rate_option, _per_second(limit))
    return Named(name, limit.capacity, window_ms, rate_option is None, create)


def name_prefix(prefix: str) -> str:
    return f"{_plain(prefix)}::"


def read_totals(reply: Any) -> Totals:
    try:
        is_map = isinstance(reply, dict)
        fields = reply if is_map else dict(zip(reply[::2], reply[1::2], strict=True))
        counts = [int(fields[key]) for key in (b"total_allowed", b"total_denied", b"unique_keys")]
        if min(counts) >= 0:
            return Totals(*counts)
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    raise StoreError("its RATELIMIT.STATS reply makes no sense")


def _wait(retry_ms: int, longest_dividend: int, longest_divisor: int) -> int:
    """The server may round its wait down, so add a millisecond, up to the longest possible."""
    return min(max(retry_ms, 0) + 1, ceil_div(longest_dividend, longest_divisor)) * MILLISECOND


def _per_second(limit: Limit) -> str:
    """A plain decimal, since the server reads no exponent."""
    whole, part = divmod(limit.count * SECOND * 10**_RATE_DIGITS // limit.period, 10**_RATE_DIGITS)
    return f"{whole}.{part:0{_RATE_DIGITS}}".rstrip("0").rstrip(".")


def _plain(text: str) -> str:
    """Only the characters that a name is known to allow, and a digest if any were replaced."""
    plain = re.sub(r"[^A-Za-z0-9:_-]", "_", text)
    return plain if plain == text else f"{plain}-{sha256(text.encode()).hexdigest()[:8]}"
