"""This process's copy of the list of bans, and the changes that it makes to the list."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Final

from ..core.limit import BanRule
from ..core.restriction import Banned
from ..core.units import NEVER
from ..policy.model import Policy
from ..runtime.clock import Clock
from ..runtime.io import IO
from ..stores.contract import Note, Notes, StoreError
from .ban_records import (
    MARKER,
    MOST_BY_HAND,
    MOST_OTHERS,
    NO_PAGE,
    PAGES,
    Page,
    Record,
    merged,
    outlasting,
    page_name,
    page_of,
    read_page,
    shared,
)
from .broadcast import Broadcast, Subscriber

# The kind of the event. Its payload is the changed pages' numbers, as two hex digits each.
_CHANGED: Final = "bans"
# More full pages than this might not arrive within `store_timeout`.
_PAGES_IN_A_READ: Final = 32
_MOST_UNSENT_IN_A_PAGE: Final = MOST_OTHERS * 5 // 4
_ALL_PAGES: Final = range(PAGES)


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
        self._names_in_shadow = frozenset(_names_in_shadow(policy))
        self._broadcast.require_check()

    def _forget(self) -> None:
        # By page: what the store last had, the records that it has yet to get, and both together.
        self._stored = [NO_PAGE] * PAGES
        self._unsent: dict[int, dict[str, Record]] = {}
        self._records: list[dict[str, Record]] = [{} for _ in _ALL_PAGES]
        # The same records in one table, since finding a name's page would slow every request.
        self._by_key: dict[str, Record] = {}
        # The kinds of name that have had a record, such as "ip". A request works out only those.
        self.kinds: set[str] = set()
        self._last_ends = [0] * PAGES
        # When the last ban in force will have ended.
        self._last_end = 0
        # The pages to read after the next poll.
        self._outdated = set(_ALL_PAGES)

    def record_of(self, key: str) -> Record | None:
        return self._by_key.get(key)

    def longest(self, records: Iterable[Record | None]) -> Banned | None:
        """The refusal for the ban that ends last, of those that are in force."""
        last = None
        for record in records:
            if record is None or record.limit_name in self._names_in_shadow:
                continue
            if last is None or record.ends_at > last.ends_at:
                last = record
        if last is None or not (wait := last.left(self._now())):
            return None
        return Banned(wait, last.limit_name or None)

    def in_force(self) -> list[Record]:
        now = self._now()
        with self._lock:
            records = [*self._by_key.values()]
        return [x for x in records if x.enforced_until > now]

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
        now, number, durations = self._now(), page_of(key), rule.durations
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
                reason=shared(f"refused {times} by {limit_name!r}"),
                level=level + 1,
                level_ends_at=ends_at + durations[-1],
            )
            unsent = self._unsent.setdefault(number, {})
            self._records[number][key] = unsent[key] = record
            self._index({key: record})
            self._note_end(number, max(self._last_ends[number], record.enforced_until))
            if len(unsent) > _MOST_UNSENT_IN_A_PAGE:
                self._combine(number)
        return record

    async def send(self, io: IO, keys: Iterable[str] | None = None) -> None:
        """Send what is unsent, or only the pages of these keys. A failure is left for later."""
        if not (self._unsent and self._broadcast.is_shared and self._broadcast.feature.may_try()):
            return
        with self._lock:
            numbers = self._unsent if keys is None else map(page_of, keys)
            due = {n: [*self._unsent[n].values()] for n in numbers if n in self._unsent}
        sent = []
        try:
            await self._mark(io, [record for records in due.values() for record in records])
            for number, records in due.items():
                await self._write(io, number, records)
                sent.append(number)
        except StoreError as error:
            self._broadcast.feature.note_failure(error)
        if sent:
            await self._announce(io, sent)

    async def load(self, io: IO, numbers: Sequence[int] = _ALL_PAGES) -> None:
        """Raises StoreError."""
        is_first = len(numbers) == PAGES and not any(page.origin for page in self._stored)
        if is_first and await self._notes.read(io, [MARKER]) == [""]:
            return
        for start in range(0, len(numbers), _PAGES_IN_A_READ):
            before = {n: self._stored[n] for n in numbers[start : start + _PAGES_IN_A_READ]}
            texts = await self._notes.read(io, [*map(page_name, before)])
            for number, text in zip(before, texts, strict=True):
                self._adopt(number, read_page(text, self._by_key), before[number])

    async def clear(self, io: IO) -> None:
        """After the store was cleared. A page that stayed missing would be restored by others."""
        with self._lock:
            pages = {n: page for n, page in enumerate(self._stored) if page.origin}
            self._forget()
        for number, page in pages.items():
            empty = Page(page.origin, page.version + 1, {}).as_note(self._now())
            await self._notes.update(io, page_name(number), _always(empty))
        if pages:
            await self._announce(io, pages)

    def on_event(self, payload: str) -> None:
        with suppress(ValueError):
            self._outdated.update(bytes.fromhex(payload))

    def on_missed(self) -> None:
        self._outdated.update(_ALL_PAGES)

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
        def latest(page: Page) -> list[Record]:
            now = record.changed_at
            others = (each for each in page.records.values() if each.key != record.key)
            if record.is_by_hand(now) and sum(x.is_by_hand(now) for x in others) >= MOST_BY_HAND:
                return []  # not raised, since other callers' steps may share the transaction
            lasts = (page.records.get(record.key), self.record_of(record.key))
            return [record._replace(changed_at=max([now, *(x.changed_at + 1 for x in lasts if x)]))]

        try:
            await self._mark(io, [record])
            page = await self._write(io, page_of(record.key), [record], latest)
        except StoreError as error:
            self._broadcast.feature.note_failure(error)
            raise
        if record.ends_at and not latest(page):
            raise ListFull
        if not await self._announce(io, [page_of(record.key)]):
            raise StoreError("it has the change, but the other processes could not be told")

    async def _mark(self, io: IO, records: Sequence[Record]) -> None:
        """Before writing these records, see that MARKER exists and will outlast them."""
        now = self._now()
        until = outlasting(records, now)

        def extend(text: str) -> Note:
            latest = max(until, int(text) if text.isdecimal() and len(text) < 18 else 0)
            return Note(str(latest), latest - now)

        await self._notes.update(io, MARKER, extend)

    async def _write(
        self,
        io: IO,
        number: int,
        records: Sequence[Record],
        amended: Callable[[Page], Sequence[Record]] | None = None,
    ) -> Page:
        now, before = self._now(), self._stored[number]

        def change(text: str) -> Note:
            page = read_page(text, self._by_key)
            return page.with_records(amended(page) if amended else records, now).as_note(now)

        text = await self._notes.update(io, page_name(number), change)
        page = read_page(text, self._by_key)
        self._adopt(number, page, before, records)
        return page

    def _adopt(self, number: int, page: Page, before: Page, sent: Sequence[Record] = ()) -> None:
        """`before` is what this process held when it asked the store."""
        with self._lock:
            unsent, held = self._unsent.setdefault(number, {}), self._stored[number]
            for record in sent:
                if unsent.get(record.key) is record:
                    del unsent[record.key]
            if held is before or page.version > held.version:  # else a later answer came first
                self._stored[number] = page
                if not page.follows(before):
                    self._unsent[number] = {**held.records, **unsent}
            self._combine(number)

    def _combine(self, number: int) -> None:
        stored, unsent = self._stored[number].records, self._unsent.pop(number, {})
        records = merged(stored, unsent.values(), self._now()) if unsent else dict(stored)
        for key in self._records[number].keys() - records.keys():
            del self._by_key[key]
        self._records[number] = records
        self._index(records)
        if needed := {key: x for key, x in records.items() if x != stored.get(key)}:
            self._unsent[number] = needed
        self._note_end(number, max((x.enforced_until for x in records.values()), default=0))

    def _index(self, records: Mapping[str, Record]) -> None:
        self.kinds.update([key.partition(":")[0] for key in records if key not in self._by_key])
        self._by_key.update(records)

    def _note_end(self, number: int, last_end: int) -> None:
        if last_end != self._last_ends[number]:
            self._last_ends[number] = last_end
            self._last_end = max(self._last_ends)
            self._broadcast.require_check()

    async def _announce(self, io: IO, numbers: Iterable[int]) -> bool:
        return await self._broadcast.publish(io, _CHANGED, bytes(numbers).hex())


def _names_in_shadow(policy: Policy) -> Iterator[str]:
    for name in (*policy.plans, *policy.limits):
        limits = policy.limits_named(name, with_overrides=False)
        banning = [each for each in limits if each.ban]
        if policy.shadow or (banning and all(each.shadow for each in banning)):
            yield name


def _always(note: Note) -> Callable[[str], Note]:
    return lambda _: note
