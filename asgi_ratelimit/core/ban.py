"""A limit's `ban` setting, and a ban as programs see it."""

from dataclasses import dataclass

from .caller import Caller


@dataclass(frozen=True, slots=True)
class BanRule:
    """Ban whoever is refused `refusals` times within `period`."""

    refusals: int
    period: int
    # Of a caller's first ban, their second, and so on. The last one repeats.
    durations: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Ban:
    """A ban in force. `remaining` is in seconds, or None if it has no end."""

    caller: Caller
    remaining: float | None
    reason: str | None
