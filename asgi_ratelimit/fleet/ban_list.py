"""The list of bans: its stored format 1, and this process's copy of it.

Each of the notes `bans:v1:0` to `bans:v1:255` is a JSON array: the page's origin, its version, and
an array of records. A record is an array of the fields of `Record`. Its page is the CRC-32 of its
key, modulo 256. The note `bans:v1` exists if any page does, and holds a time that outlasts them
all.
"""

import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter, index
from secrets import token_hex
from typing import Final, NamedTuple, Self, TypeVar
from zlib import crc32

from ..core.caller import Caller, caller_named, escaped
from ..core.decision import Banned
from ..core.limit import BanRule
from ..core.units import DAY, NEVER, SECOND, spell_period
from ..policy.model import Policy
from ..runtime.clock import Clock
from ..runtime.io import IO
from ..runtime.log import logger
from ..stores.contract import Note, Notes, StoreError
from .broadcast import Broadcast, Subscriber

T = TypeVar("T")

_MARKER: Final = "bans:v1"
PAGES: Final = 256
# The most that a page holds of bans by hand that are in force, and of all other records.
MOST_BY_HAND: Final = 64
MOST_OTHERS: Final = 32
# Begins the key of a ban that a shadow limit would have made.
SHADOW: Final = "shadow "
# Begins the name in a ban by hand that was given a bare id, which may be a signed-in user's.
ANY_KIND: Final = "any:"
_KEPT_AFTER_END: Final = 30 * DAY
# Of a record's fields.
_TYPES: Final = [str, str, int, int, str, str, int, int]
# The kind of the event. Its payload is the changed pages' numbers, as two hex digits each.
_CHANGED: Final = "bans"
# More full pages than this might not arrive within `store_timeout`.
_PAGES_IN_A_READ: Final = 32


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


class _Page(NamedTuple):
    origin: str = ""
    version: int = 0
    records: Mapping[str, Record] = {}

    @classmethod
    def read(cls, text: str) -> Self:
        """What the limiter could not have written is read as no page."""
        with suppress(ValueError, TypeError, RecursionError):
            origin, version, rows = json.loads(text)
            if all([*map(type, row)] == _TYPES for row in rows):
                return cls(str(origin), index(version), {row[0]: Record(*row) for row in rows})
        return cls()

    def next(self, records: Mapping[str, Record], now: int) -> Note:
        """The next version, which holds these records."""
        page = [self.origin or token_hex(6), self.version + 1, [*records.values()]]
        text = json.dumps(page, separators=(",", ":"))
        return Note(text, _outlasting(records.values(), now) - now, must_stay=True)


def _page_of(key: str) -> int:
    return crc32(key.encode()) % PAGES


def _outlasting(records: Iterable[Record], now: int) -> int:
    """A time after all of them have expired. It is a whole day, so that it seldom changes."""
    return (max([now, *(each.expires_at for each in records)]) // DAY + 2) * DAY


def _merged(page: Mapping[str, Record], changes: Iterable[Record], now: int) -> dict[str, Record]:
    """With the changes that win, and without the records that have expired or do not fit."""
    result = dict(page)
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


class ListFull(Exception):
    """There is no room for another ban by hand."""


class BanList(Subscriber):
    def __init__(self, notes: Notes, broadcast: Broadcast, policy: Policy, clock: Clock) -> None:
        self._notes = notes
        self._broadcast = broadcast
        self._now = clock.epoch
        self._lock = threading.Lock()
        self._forget()
        self.use(policy)
        broadcast.subscribe(_CHANGED, self)

    def use(self, policy: Policy) -> None:
        self._has_deny_list = policy.identity.deny is not None
        # Putting a limit in shadow must stop it refusing anyone, by its earlier bans too.
        names = (*policy.plans, *policy.limits)
        self._names_in_shadow = {name for name in names if _is_shadow(policy, name)}
        self._broadcast.needs_check = True

    def _forget(self) -> None:
        # By page: what the store last had, the records that it has yet to get, and both together.
        # Each is replaced and never changed, so that a request can read it without the lock.
        self._stored = [_Page()] * PAGES
        self._unsent: dict[int, list[Record]] = {}
        self._records = [page.records for page in self._stored]
        # The kinds of name that have had a record, such as "ip", and whether any name was a digest.
        # A request works out only such names.
        self.kinds: set[str] = set()
        self.has_digests = False
        # When the last ban in force will have ended: of each page, and of all.
        self._last_ends, self._last_end = [0] * PAGES, 0
        # The pages to read after the next poll.
        self._outdated = set(range(PAGES))

    def record_of(self, key: str) -> Record | None:
        return self._records[_page_of(key)].get(key)

    def longest(self, records: Iterable[Record | None]) -> Banned | None:
        """The refusal for the ban that ends last, of those that are in force."""
        bans = [x for x in records if x and x.limit_name not in self._names_in_shadow]
        if not bans:
            return None
        last = max(bans, key=attrgetter("ends_at"))
        wait = last.left(self._now())
        return Banned(wait, last.limit_name or None) if wait else None

    def in_force(self) -> list[Record]:
        now = self._now()
        return [x for page in self._records for x in page.values() if x.enforced_until > now]

    async def ban(self, io: IO, who: str, name: str, duration: int, reason: str) -> Record:
        """By hand, in place of any ban that the caller has. Raises StoreError or ListFull."""
        now = self._now()
        ends_at = NEVER if duration == NEVER else now + duration
        record = Record(who, name, now, ends_at, reason=reason)
        await self._replace(io, record)
        return record

    async def unban(self, io: IO, who: str) -> None:
        """Raises StoreError."""
        # With an end of 0, it has ended even for a host whose clock is behind.
        await self._replace(io, Record(who, "", self._now(), 0))

    def impose(
        self, key: str, name: str, limit_name: str, rule: BanRule, since: int
    ) -> Record | None:
        """A limit's ban, which holds here at once. None if the record has changed after `since`."""
        now, number, durations = self._now(), _page_of(key), rule.durations
        times = "once" if rule.refusals == 1 else f"{rule.refusals} times"
        with self._lock:
            last = self.record_of(key)
            if last is not None and last.changed_at != since:
                return None
            level = last.level if last is not None and now < last.level_ends_at else 0
            ends_at = now + durations[min(level, len(durations) - 1)]
            record = Record(
                key=key,
                name=name,
                changed_at=max(now, since + 1),
                ends_at=ends_at,
                limit_name=limit_name,
                reason=f"refused {times} by {limit_name!r}",
                level=level + 1,
                level_ends_at=ends_at + durations[-1],
            )
            self._hold(number, _merged(self._records[number], [record], now))
        return record

    async def send(self, io: IO, key: str | None = None) -> None:
        """Send what is unsent, or only the page of this key. A failure is left for later."""
        due = {n: x for n, x in self._unsent.copy().items() if key is None or n == _page_of(key)}
        if not (due and self._broadcast.is_shared) or self._broadcast.feature.blocks_calls:
            return
        sent = []
        try:
            await self._mark(io, [record for records in due.values() for record in records])
            for number, records in due.items():
                await self._write(io, number, _always(records))
                sent.append(number)
        except StoreError as error:
            self._broadcast.feature.note_failure(error)
        if sent:
            await self._announce(io, sent)

    async def load(self, io: IO, numbers: Sequence[int] = range(PAGES)) -> None:
        """Raises StoreError."""
        is_first = len(numbers) == PAGES and not any(page.origin for page in self._stored)
        if is_first and await self._notes.read(io, [_MARKER]) == [""]:
            return
        for start in range(0, len(numbers), _PAGES_IN_A_READ):
            before = {n: self._stored[n] for n in numbers[start : start + _PAGES_IN_A_READ]}
            texts = await self._notes.read(io, [f"{_MARKER}:{n}" for n in before])
            for number, text in zip(before, texts, strict=True):
                self._adopt(number, _Page.read(text), before[number])

    async def clear(self, io: IO) -> None:
        """After the store was cleared. A page that stayed missing would be restored by others."""
        with self._lock:
            pages = {n: page for n, page in enumerate(self._stored) if page.origin}
            self._forget()
        for number, page in pages.items():
            await self._notes.update(io, f"{_MARKER}:{number}", _always(page.next({}, self._now())))
        if pages:
            await self._announce(io, pages)

    def on_event(self, payload: str) -> None:
        with suppress(ValueError):
            self._outdated.update(bytes.fromhex(payload))

    def on_missed(self) -> None:
        self._outdated.update(range(PAGES))

    async def after_poll(self, io: IO, *, has_failed: bool) -> None:
        if self._outdated and not has_failed:
            numbers = [*self._outdated]
            self._outdated.difference_update(numbers)
            try:
                await self.load(io, numbers)
            except StoreError as error:
                self._outdated.update(numbers)
                self._broadcast.feature.note_failure(error)

    def restricts(self) -> bool:
        return self._has_deny_list or self.holds_state()

    def holds_state(self) -> bool:
        return self._now() < self._last_end

    async def _replace(self, io: IO, record: Record) -> None:
        def latest(page: _Page) -> list[Record]:
            now = record.changed_at
            others = (each for each in page.records.values() if each.key != record.key)
            if record.is_by_hand(now) and sum(x.is_by_hand(now) for x in others) >= MOST_BY_HAND:
                return []  # not raised, since other callers' steps may share the transaction
            lasts = (page.records.get(record.key), self.record_of(record.key))
            return [record._replace(changed_at=max([now, *(x.changed_at + 1 for x in lasts if x)]))]

        number = _page_of(record.key)
        try:
            await self._mark(io, [record])
            page = await self._write(io, number, latest)
        except StoreError as error:
            self._broadcast.feature.note_failure(error)
            raise
        if record.ends_at and not latest(page):
            raise ListFull
        if not await self._announce(io, [number]):
            raise StoreError("it has the change, but the other processes could not be told")

    async def _mark(self, io: IO, records: Sequence[Record]) -> None:
        """Before writing these records, see that the marker exists and will outlast them."""
        now = self._now()
        until = _outlasting(records, now)

        def extend(text: str) -> Note:
            latest = max(until, int(text) if text.isdecimal() and len(text) < 18 else 0)
            return Note(str(latest), latest - now, must_stay=True)

        await self._notes.update(io, _MARKER, extend)

    async def _write(self, io: IO, number: int, changes: Callable[[_Page], list[Record]]) -> _Page:
        now, before = self._now(), self._stored[number]

        def change(text: str) -> Note:
            page = _Page.read(text)
            return page.next(_merged(page.records, changes(page), now), now)

        page = _Page.read(await self._notes.update(io, f"{_MARKER}:{number}", change))
        self._adopt(number, page, before)
        return page

    def _adopt(self, number: int, page: _Page, before: _Page) -> None:
        """`before` is what this process held when it asked the store."""
        with self._lock:
            held = self._stored[number]
            if held is not before and page.version <= held.version:
                return  # a later answer came first
            was_lost = page.origin != before.origin or page.version < before.version
            ours = self._records[number].values() if was_lost else self._unsent.get(number)
            self._stored[number] = page
            self._hold(number, _merged(page.records, ours, self._now()) if ours else page.records)

    def _hold(self, number: int, records: Mapping[str, Record]) -> None:
        self.kinds |= {key.partition(":")[0] for key in records}
        self.has_digests |= any(":#" in key for key in records)
        self._records[number], stored = records, self._stored[number].records
        if unsent := [each for key, each in records.items() if each != stored.get(key)]:
            self._unsent[number] = unsent
        else:
            self._unsent.pop(number, None)
        self._last_ends[number] = max((x.enforced_until for x in records.values()), default=0)
        self._last_end = max(self._last_ends)
        self._broadcast.needs_check = True

    async def _announce(self, io: IO, numbers: Iterable[int]) -> bool:
        return await self._broadcast.publish(io, _CHANGED, bytes(numbers).hex())


def _is_shadow(policy: Policy, name: str) -> bool:
    banning = [each for each in policy.limits_named(name, with_overrides=False) if each.ban]
    return policy.shadow or (bool(banning) and all(each.shadow for each in banning))


def _always(value: T) -> Callable[[object], T]:
    return lambda _: value


def log_ban(ban: Record) -> None:
    duration = ban.duration
    is_shadow, is_endless = ban.is_shadow, duration == NEVER
    logger.warning(
        "%s %s %s%s",
        "shadow: would have banned" if is_shadow else "banned",
        ban.shown_name,
        "with no end" if is_endless else f"for {_spelled(duration)}",
        escaped(ban.reason and f": {ban.reason}"),
        extra={
            "ratelimit_event": "would_ban" if is_shadow else "ban",
            "ratelimit_caller": ban.shown_name,
            "ratelimit_seconds": None if is_endless else duration / SECOND,
            "ratelimit_limit": ban.limit_name or None,
            "ratelimit_reason": escaped(ban.reason) or None,
        },
    )


def log_unban(name: str) -> None:
    logger.warning(
        "unbanned %s", name, extra={"ratelimit_event": "unban", "ratelimit_caller": name}
    )


def _spelled(duration: int) -> str:
    text = spell_period(duration)
    return text if text[0].isdigit() else f"1 {text}"
