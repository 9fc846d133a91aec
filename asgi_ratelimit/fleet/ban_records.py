"""The stored list of bans, format 1.

Each of the notes `bans:v1:0` to `bans:v1:255` is a JSON array: the page's origin, its version, and
an array of records. A record is an array of the fields of `Record`. Its page is the CRC-32 of its
key, modulo 256. The note `bans:v1` exists if any page does, and holds a time that outlasts them
all.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from operator import index
from secrets import token_hex
from typing import Any, Final, NamedTuple
from zlib import crc32

from ..core.caller import Caller, caller_named
from ..core.units import DAY, NEVER, SECOND
from ..stores.contract import Note

MARKER: Final = "bans:v1"
PAGES: Final = 256
# The most that a page holds of bans by hand that are in force, and of all other records.
MOST_BY_HAND: Final = 64
MOST_OTHERS: Final = 32
# Begins the key of a ban that a shadow limit would have made.
SHADOW: Final = "shadow "

# Begins the name in a ban by hand that was given a bare id, which may be a signed-in user's.
ANY_KIND: Final = "any:"
_KEPT_AFTER_END: Final = 30 * DAY


@dataclass(frozen=True, slots=True)
class Ban:
    """A ban in force. `remaining` is in seconds, or None if it has no end."""

    caller: Caller
    remaining: float | None
    reason: str | None


class Record(NamedTuple):
    """A caller's last ban. `unban` leaves one that has ended."""

    # The caller's stored name, after SHADOW if that applies.
    key: str
    # The caller's readable name.
    name: str
    changed_at: int
    ends_at: int
    # The name of the limit that made it. Empty for a ban by hand.
    limit_name: str = ""
    reason: str = ""
    # How many bans in a row this makes, and when that number is forgotten.
    level: int = 0
    level_ends_at: int = 0

    @property
    def expires_at(self) -> int:
        return max(max(self.changed_at, self.ends_at) + _KEPT_AFTER_END, self.level_ends_at)

    @property
    def is_shadow(self) -> bool:
        return self.key.startswith(SHADOW)

    @property
    def who(self) -> str:
        return self.key.removeprefix(SHADOW)

    @property
    def shown_name(self) -> str:
        is_bare = self.name.startswith(ANY_KIND)
        return "id:" + self.name.removeprefix(ANY_KIND) if is_bare else self.name

    @property
    def enforced_until(self) -> int:
        return 0 if self.is_shadow else self.ends_at

    @property
    def duration(self) -> int:
        """To the millisecond, since `changed_at` may have been moved past an earlier record's."""
        return NEVER if self.ends_at == NEVER else round(self.ends_at - self.changed_at, -3)

    def left(self, now: int) -> int:
        """How long it has to run: 0 if it has ended, and NEVER if it has no end."""
        return NEVER if self.ends_at == NEVER else max(0, self.ends_at - now)

    def as_ban(self, now: int) -> Ban:
        left = self.left(now)
        return Ban(
            caller_named(self.shown_name),
            None if left == NEVER else left / SECOND,
            self.reason or None,
        )

    def is_by_hand(self, now: int) -> bool:
        """Whether it is a ban by hand that is in force."""
        return not self.limit_name and self.ends_at > now

    def supersedes(self, other: "Record | None") -> bool:
        if other is None:
            return True
        would_lengthen = bool(self.limit_name) and other.ends_at > self.changed_at
        return self.changed_at > other.changed_at and not would_lengthen


class Page(NamedTuple):
    origin: str
    version: int
    records: Mapping[str, Record]

    def follows(self, earlier: "Page") -> bool:
        return self.origin == earlier.origin and self.version >= earlier.version

    def with_records(self, changes: Iterable[Record], now: int) -> "Page":
        records = merged(self.records, changes, now)
        return Page(self.origin or token_hex(6), self.version + 1, records)

    def as_note(self, now: int) -> Note:
        text = json.dumps([self.origin, self.version, [*self.records.values()]], separators=_TIGHT)
        return Note(text, outlasting(self.records.values(), now) - now)


NO_PAGE: Final = Page("", 0, {})
_TIGHT: Final = (",", ":")
_TYPES: Final = [str, str, int, int, str, str, int, int]


def page_of(key: str) -> int:
    return crc32(key.encode()) % PAGES


def page_name(number: int) -> str:
    return f"{MARKER}:{number}"


def read_page(text: str, known: Mapping[str, Record]) -> Page:
    """What the limiter could not have written is read as no page.

    Unchanged records are taken from `known`, since in a flood each page is read again and again.
    """
    with suppress(ValueError, TypeError, RecursionError):
        origin, version, rows = json.loads(text)
        records = {}
        for key, *fields in rows:
            record = known.get(key)
            if record is None or record != (key, *fields):
                record = _read_record(key, *fields)
            records[record.key] = record
        return Page(str(origin), index(version), records)
    return NO_PAGE


def _read_record(*fields: Any) -> Record:
    if [*map(type, fields)] != _TYPES:
        raise TypeError
    record = Record(*fields)
    return record._replace(
        name=record.key if record.name == record.key else record.name,
        limit_name=shared(record.limit_name),
        reason=shared(record.reason),
    )


@lru_cache(maxsize=256)
def shared(text: str) -> str:
    """One object for equal texts, since thousands of records may have the same."""
    return text


def outlasting(records: Iterable[Record], now: int) -> int:
    """A time after all of them have expired. It is a whole day, so that it seldom changes."""
    return (max([now, *(each.expires_at for each in records)]) // DAY + 2) * DAY


def merged(records: Mapping[str, Record], changes: Iterable[Record], now: int) -> dict[str, Record]:
    """With the changes that win, and without the records that have expired or do not fit."""
    result = dict(records)
    for change in changes:
        if change.supersedes(result.get(change.key)):
            result.pop(change.key, None)  # of two that end together, the older is dropped first
            result[change.key] = change
    others = [each for each in result.values() if not each.is_by_hand(now)]
    others.sort(key=lambda x: (x.enforced_until > now, x.ends_at or x.changed_at))
    for position, each in enumerate(others):
        if position < len(others) - MOST_OTHERS or each.expires_at <= now:
            del result[each.key]
    return result
