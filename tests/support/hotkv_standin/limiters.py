"""HotKV's two families of rate-limit commands.

Known: GCRA.LIMIT needs no set-up or licence, admits `burst` per period, and answers
[denied, limit, remaining, retry_after_ms, reset_after_ms], with a retry of -1 when it admits.
RATELIMIT.* needs a licence and a limiter created beforehand, and answers
[allowed, remaining, retry_after_ms, limit, current], with a retry of 0 when it admits;
`remaining` is measured after the call and `current` before it. Both buckets start with the whole
limit to spend, and their rates are plain decimals per second.

Unknown: everything in `Readings`. Also guessed, with one answer only: a refusal costs a bucket
nothing, a COST above the limit is refused, `total_denied` counts calls, PEEK asks whether one more
would fit, and STATS, RESET and DROP fail on a name that does not exist.
"""

import math
import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import ClassVar

from .meters import Bucket, WindowEstimate, WindowLog
from .resp import OK, CommandError, expect_arguments, flatten, integer, unknown_command

_OPAQUE = "ERR request rejected"
_RATE_OPTIONS = {"sliding_window": None, "token_bucket": "REFILL", "leaky_bucket": "DRAIN"}


@dataclass
class _Limiter:
    algo: str
    limit: int
    window_ms: int
    per_second: Fraction | None
    meters: dict = field(default_factory=dict)
    total_allowed: int = 0
    total_denied: int = 0


class Limiters:
    """One server's rate-limit state. The caller holds the server's lock."""

    def __init__(self, readings, licensed, max_limiters):
        self.readings = readings
        self.licensed = licensed
        self.max_limiters = max_limiters
        self.relied_on_unknown = []
        self.named = {}
        self.idle_at = {}  # For each GCRA key, when its whole burst is available again.

    def execute(self, command, now):
        verb = command[0].upper()
        if verb not in self._HANDLERS:
            raise unknown_command(command)
        handler, least, most = self._HANDLERS[verb]
        if verb.startswith("RATELIMIT."):
            if command[1:] and not re.fullmatch(r"[A-Za-z0-9:_-]+", command[1]):
                self._note_unknown(command)
            if not self.licensed:
                raise CommandError(f"NOLICENSE {self._wording('this plan has no rate limiters')}")
        expect_arguments(command, least, most)
        return handler(self, command, now)

    def _note_unknown(self, command):
        if not self.relied_on_unknown or self.relied_on_unknown[-1] is not command:
            self.relied_on_unknown.append(command)

    def _wording(self, text):
        return text if self.readings.error_texts == "familiar" else "request rejected"

    def _error(self, text):
        return CommandError(f"ERR {self._wording(text)}")

    def _milliseconds(self, microseconds):
        rounded = math.floor if self.readings.retry_rounding == "down" else math.ceil
        return rounded(Fraction(microseconds, 1000))

    def _positive(self, command, text):
        if (value := integer(text)) <= 0:
            self._note_unknown(command)
            raise self._error("value must be positive")
        return value

    def _amount(self, command, text, zero_reading):
        if (amount := integer(text)) <= 0:
            self._note_unknown(command)
            if (zero_reading if amount == 0 else self.readings.negative_count) == "error":
                raise self._error("value must be positive")
        return amount

    def _options(self, words, allowed):
        names = [word.upper() for word in words[::2]]
        if len(words) % 2 or not set(names) <= allowed:
            raise self._error("syntax error")
        return dict(zip(names, words[1::2], strict=True))

    def _gcra_limit(self, command, now):
        key = command[1]
        period = self._positive(command, command[2]) * 1000
        burst = self._positive(command, command[3])
        count = self._amount(command, command[4], self.readings.count_zero) if command[4:] else 1
        if count > burst:
            self._note_unknown(command)
            if self.readings.count_above_burst == "error":
                raise self._error("count exceeds burst")
        interval = Fraction(period, burst)
        backlog = max(0, self.idle_at.get(key, now) - now)
        excess = backlog + count * interval - period
        denied = count > 0 and excess > 0
        if count and not denied:
            backlog = max(0, backlog + count * interval)
            self.idle_at[key] = now + backlog
        remaining = max(0, (period - backlog) // interval)
        retry = self._milliseconds(excess) if denied else -1
        return [int(denied), burst, remaining, retry, self._milliseconds(backlog)]

    def _gcra_reset(self, command, now):
        return self.forget_gcra(command[1:], now)

    def forget_gcra(self, keys, now):
        return sum(self.idle_at.pop(key, now) > now for key in keys)

    def _create(self, command, now):
        name = command[1]
        limit, window_ms = (self._positive(command, text) for text in command[2:4])
        options = self._options(command[4:], {"ALGO", "REFILL", "DRAIN"})
        algo = options.pop("ALGO", "sliding_window").lower()
        if algo not in _RATE_OPTIONS:
            raise self._error("unknown algorithm")
        rates = {option: self._rate(command, text) for option, text in options.items()}
        per_second = rates.get(_RATE_OPTIONS[algo])
        if _RATE_OPTIONS[algo] and per_second is None:
            self._note_unknown(command)
            steady = self.readings.missing_rate == "limit_per_window"
            per_second = Fraction(limit * 1000, window_ms) if steady else Fraction(1)
        if name in self.named:
            refused = self.readings.create_existing == "error"
        else:
            refused = self.max_limiters is not None and len(self.named) >= self.max_limiters
        if refused:
            raise self._error("rate limiter already exists or limit reached")
        self.named[name] = _Limiter(algo, limit, window_ms, per_second)
        return OK

    def _rate(self, command, text):
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            self._note_unknown(command)
            raise self._error("rate must be a plain decimal")
        if not (rate := Fraction(text)):
            raise self._error("rate must be above 0")
        return rate

    def _find(self, name):
        if name not in self.named:
            raise self._error("rate limiter not found")
        return self.named[name]

    def _new_meter(self, limiter):
        if limiter.per_second:
            return Bucket(limiter.per_second / 1_000_000)
        kind = WindowLog if self.readings.sliding_window == "log" else WindowEstimate
        return kind(limiter.window_ms * 1000)

    def _check(self, command, now):
        text = self._options(command[3:], {"COST"}).get("COST", "1")
        cost = self._amount(command, text, self.readings.cost_zero)
        return self._decide(command[1], command[2], cost, now)

    def _peek(self, command, now):
        return self._decide(command[1], command[2], 0, now)

    def _decide(self, name, key, cost, now):
        if name not in self.named and self.readings.check_unknown_name == "allow":
            return [1, 0, 0, 0, 0]
        if name not in self.named and self.readings.check_unknown_name == "opaque_error":
            raise CommandError(_OPAQUE)
        limiter = self._find(name)
        meter = limiter.meters.get(key) or self._new_meter(limiter)
        before = meter.used(now)
        must_fall_to = limiter.limit - (cost or 1)
        allowed = before <= must_fall_to
        retry = 0
        if not allowed:
            wait = meter.wait(now, must_fall_to) if must_fall_to >= 0 else limiter.window_ms * 1000
            retry = self._milliseconds(wait)
        if cost:
            limiter.meters[key] = meter
            if allowed:
                meter.add(now, cost)
                limiter.total_allowed += max(0, cost)
            else:
                limiter.total_denied += 1
        remaining = max(0, math.floor(limiter.limit - meter.used(now)))
        return [int(allowed), remaining, retry, limiter.limit, math.ceil(before)]

    def _reset(self, command, now):
        self._find(command[1]).meters.pop(command[2], None)
        return OK

    def _stats(self, command, now):
        limiter = self._find(command[1])
        stats = {
            "name": command[1],
            "algo": limiter.algo,
            "limit": limiter.limit,
            "window_ms": limiter.window_ms,
            "unique_keys": len(limiter.meters),
            "total_allowed": limiter.total_allowed,
            "total_denied": limiter.total_denied,
        }
        return stats if self.readings.stats_shape == "map" else flatten(stats)

    def _drop(self, command, now):
        self._find(command[1])
        del self.named[command[1]]
        return OK

    def _list(self, command, now):
        return list(self.named)

    # Each verb's handler, and its least and most arguments.
    _HANDLERS: ClassVar = {
        "GCRA.LIMIT": (_gcra_limit, 3, 4),
        "GCRA.RESET": (_gcra_reset, 1, None),
        "RATELIMIT.CREATE": (_create, 3, 9),
        "RATELIMIT.CHECK": (_check, 2, 4),
        "RATELIMIT.PEEK": (_peek, 2, 2),
        "RATELIMIT.RESET": (_reset, 2, 2),
        "RATELIMIT.STATS": (_stats, 1, 1),
        "RATELIMIT.DROP": (_drop, 1, 1),
        "RATELIMIT.LIST": (_list, 0, 0),
    }
