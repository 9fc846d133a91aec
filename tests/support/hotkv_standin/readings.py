"""The questions about HotKV that no public source answers, each with its plausible answers."""

from dataclasses import dataclass, fields
from typing import Literal, get_args


@dataclass(frozen=True)
class Readings:
    """One answer to each open question. The defaults are the best guesses."""

    #: GCRA.LIMIT with a count of 0.
    count_zero: Literal["peek", "error"] = "peek"
    #: GCRA.LIMIT with a count that could never fit.
    count_above_burst: Literal["deny", "error"] = "deny"
    #: A count or COST below 0.
    negative_count: Literal["error", "refund"] = "error"
    #: Whether GCRA state is an ordinary key, in that DEL removes it.
    gcra_state: Literal["key", "apart"] = "key"
    #: Whether errors say "not found" and "already exists", or give nothing to match on.
    error_texts: Literal["familiar", "opaque"] = "familiar"
    #: RATELIMIT.CREATE on a name in use: refuse, or replace the limiter and lose its counts.
    create_existing: Literal["error", "wipe"] = "error"
    #: CHECK or PEEK on a name never created. "allow" answers [1, 0, 0, 0, 0] and counts nothing.
    check_unknown_name: Literal["error", "opaque_error", "allow"] = "error"
    #: What a restart does to limiters and their counts.
    restart: Literal["forget", "survive"] = "forget"
    #: RATELIMIT.CHECK with COST 0.
    cost_zero: Literal["error", "peek"] = "error"
    #: A record of every admission, or two fixed windows with the older one weighted.
    sliding_window: Literal["log", "estimate"] = "log"
    #: How waits become whole milliseconds. Rounding down lets a refusal say 0.
    retry_rounding: Literal["down", "up"] = "down"
    #: RATELIMIT.STATS as flat pairs, or as a map. RESP2 has no maps, so there both are flat.
    stats_shape: Literal["flat", "map"] = "flat"
    #: The rate of a bucket created without REFILL or DRAIN.
    missing_rate: Literal["limit_per_window", "one_per_second"] = "limit_per_window"

    def __post_init__(self):
        # A misspelt answer would otherwise pass silently for one of the others.
        for field in fields(self):
            if getattr(self, field.name) not in get_args(field.type):
                raise ValueError(f"{field.name} must be one of {get_args(field.type)}")


LIKELY = Readings()
CONTRARY = Readings(
    count_zero="error",
    count_above_burst="error",
    negative_count="refund",
    gcra_state="apart",
    error_texts="opaque",
    create_existing="wipe",
    check_unknown_name="opaque_error",
    restart="survive",
    cost_zero="peek",
    sliding_window="estimate",
    retry_rounding="up",
    stats_shape="map",
    missing_rate="one_per_second",
)
