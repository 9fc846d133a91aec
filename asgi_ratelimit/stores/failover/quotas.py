"""What the standby knows of quotas: a copy of each as the store last showed it.

The copy is never changed by what this host does without the store. That goes to the journal, and to
a second meter, the host's part, which starts from its share of what the copy has left. So the copy
can be handed back to a store that has restarted, and `core.books` takes from it only what was lost.

A copy is a record, of the meter and this host's own use, and a note of the books. The note also
names the limit and its owner, so that every copy can be handed back without waiting for a request.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from struct import Struct
from typing import Any, Final, NamedTuple

from ...core.algorithms.base import HEAD
from ...core.algorithms.quota import look_at, open_books, record_of, schedule_of
from ...core.books import Books, Stored, entry_id
from ...core.meter import Meter
from ...core.step import Charge, QuotaVerdict
from ...core.units import NEVER
from ..ledger import Ledger
from .journal import (
    Changes,
    Entry,
    anchor_of,
    limit_as_text,
    limit_from_text,
    remembered,
    servers_in,
)

# The 1 is the version of the format. A note is a line of JSON, and then the books.
_NOTE: Final = b"books/1/"
# The numbers of a `Copy`, after its meter. A ledger reads them as a reservation that has lapsed.
_COUNTS: Final = Struct("<qqq")
# In place of a note's count of runs, to have the copy sent whatever that count is.
_TO_BE_SENT: Final = -1


class Copy(NamedTuple):
    meter: Meter
    # This host's part of `used`.
    own_use: int
    # How many answers have changed what is left.
    answers: int
    # The run of the server that gave the last.
    run: int


class QuotaCopies:
    """A view of the standby, for the length of one transaction."""

    def __init__(self, ledger: Ledger[Any], now: int) -> None:
        self._ledger = ledger
        self._table = ledger.table
        self._now = now

    @property
    def time(self) -> int:
        return self._ledger.quota.unix_time(self._now)

    def find(self, charge: Charge) -> Copy | None:
        record = self._ledger.record_of(charge)
        if record is None:
            return None
        counts = _COUNTS.unpack_from(record, len(record) - _COUNTS.size)
        return Copy(Meter.unpack(record, HEAD.size), *counts)

    def learn(self, answer: QuotaVerdict, own_use: int = 0, runs: int | None = None) -> None:
        """Copy an answer. If the store has just taken in the copy, `runs` is how often the server's
        run had changed by then."""
        charge, run, old = answer.charge, answer.meter.run, self.find(answer.charge)
        meter, books, looked_at = answer.meter, answer.books, answer.looked_at
        if looked_at and looked_at.meter:
            meter, books = looked_at.meter, looked_at.books
        is_stored = looked_at.meter if looked_at else meter.has_books
        if old is None and not (is_stored or answer.ticket or meter.used or meter.credit):
            return  # the store has nothing of it
        answers = 0
        if old is not None:
            if old.run != run and runs is None:  # keep what the store may have lost
                self._write_note(charge, _TO_BE_SENT)
                return
            if old.run == run and old.meter.written_at > meter.written_at:  # it was overtaken
                meter, books = old.meter, books if meter.edition == old.meter.edition else None
            own_use += old.own_use if old.meter.counts_from == meter.counts_from else 0
            answers = old.answers
        # The answer to a journal gives no new share, since other hosts may not have sent theirs.
        if runs is None and (old is None or old.meter.room != meter.room):
            answers += 1
        if not books and (old is None or old.meter.edition != meter.edition):
            books = None if meter.has_books else b""
            runs = _TO_BE_SENT if meter.has_books else runs  # the answer to that has the books
        record = record_of(meter, _COUNTS.pack(own_use, answers, run))
        if self._ledger.keep(charge, record, self._now) and (runs, books) != (None, None):
            self._write_note(charge, runs, books)

    def convert_former(self, charge: Charge, entry: Entry | None) -> None:
        """Make a copy from the record of a release before 0.3, which held its journal too."""
        former = self._ledger.former_of(charge)
        if former is None or self.find(charge):
            return
        changes = entry.unsent if entry else []
        unsent = sum(x.amount for x in changes if x.ticket >= former.starts_at)
        stored = Stored(None, None, former._replace(used=max(0, former.used - unsent)))
        meter, books = open_books(charge, stored, self.time, 0).close()
        self._ledger.forget(charge)
        self._ledger.keep(charge, record_of(meter, _COUNTS.pack(0, 0, 0)), self._now)
        self._write_note(charge, _TO_BE_SENT, books)

    def may_be_lost(self, charge: Charge) -> bool:
        """Whether there is a copy, and a server has restarted since the store last took it in."""
        note = self._table.note(_name(charge))
        if note is None or _read(note)[0]["runs"] == servers_in(self._table).changes:
            return False
        return self.find(charge) is not None

    def page(self, most: int) -> Iterator[Charge]:
        """Of the next notes, the budgets to restore. A note whose record has gone is deleted."""
        runs = servers_in(self._table).changes
        for note in self._table.scan_notes(_NOTE, most):
            saved, _ = _read(note)
            charge = remembered(limit_from_text(saved["limit"]), saved["who"], saved.get("anchor"))
            if self._ledger.record_of(charge) is None:
                self._table.put_note(_name(charge), None)
            elif saved["runs"] != runs:
                yield charge

    def whole(self, charge: Charge, entry: Entry | None) -> QuotaVerdict:
        """A look at the quota as the store would have it, once it had this host's journal."""
        time, copy = self.time, self.find(charge)
        unsent = entry.unsent if entry else []
        meter = copy and copy.meter
        is_plain = not any(changes.reset or changes.earlier for changes in unsent)
        schedule = schedule_of(charge)
        if meter and is_plain and meter.is_current(charge.limit, schedule, time, meter.run):
            meter.adopt(charge.limit)
            amount = sum(each.amount for each in unsent if each.ticket >= meter.starts_at)
            if amount >= 0:
                meter.draw(amount)
            else:
                meter.give_back(-amount)
        else:
            stored = self.stored(charge) or Stored(None)
            books = open_books(charge, stored, time, meter.run if meter else 0)
            for changes in unsent:
                enter(books, changes)
            books.adopt()
            meter, _ = books.close()
        meter.reserved = 0
        return look_at(charge, meter, time)

    def start_part(self, part: Charge, whole: Charge, entry: Entry, share: Fraction) -> None:
        """Give the host's part its share of what is left, if it has had none since that changed."""
        copy, record = self.find(whole), self._ledger.record_of(part)
        answers, time = copy.answers if copy else 0, self.time
        limit, schedule = part.limit, schedule_of(part)
        meter = Meter.unpack(record, HEAD.size) if record else None
        if meter and meter.edition == answers and meter.is_current(limit, schedule, time, 0):
            return
        left = self.whole(whole, entry).meter
        unspent = max(min(1, left.unspent), int(left.unspent * share), 0)
        allowance = min(unspent, limit.capacity)
        overage = min(limit.overage, max(0, int((left.room - max(0, left.unspent)) * share)))
        meter = replace(
            Meter.fresh(limit, part.who, schedule, time, 0),
            included=limit.capacity - allowance,
            credit=unspent - allowance,
            overage=limit.overage - overage,
            edition=answers,  # of the copy that it was started from
            # It has no books, so it must never need a posting.
            line=1,
            valid_until=left.ends_at,
            schedule_id=left.schedule_id,
            ends_at=left.ends_at,
            needed_until=left.ends_at,
            expires_at=left.ends_at,
        )
        self._ledger.keep(part, record_of(meter), self._now)

    def stored(self, charge: Charge) -> Stored | None:
        copy, note = self.find(charge), self._table.note(_name(charge))
        return copy and Stored(copy.meter, note and _read(note)[1])

    def _write_note(self, charge: Charge, runs: int | None, books: bytes | None = None) -> None:
        """Whatever is None stays as it was."""
        old = self._table.note(_name(charge))
        saved, old_books = _read(old or b'{"runs": %d}' % servers_in(self._table).changes)
        saved |= {"limit": limit_as_text(charge.limit), "who": charge.who}
        saved["anchor"] = anchor_of(charge) or saved.get("anchor")
        if runs is not None:
            saved["runs"] = runs
        books = old_books if books is None else books
        self._table.put_note(_name(charge), json.dumps(saved).encode() + b"\n" + books)


def enter(books: Books, changes: Changes) -> None:
    """Enter in a quota's books, once, what a host did without the store."""
    if books.has_entry(id := entry_id(changes.id)):
        return
    books.adopt()
    doubted = [(time, -amount) for time, amount, at in changes.doubted if at != books.last_change]
    for number, (time, amount) in enumerate([*changes.earlier, *doubted]):
        _enter(books, entry_id(f"{changes.id} {number}"), amount, time)
    is_reset = changes.reset and changes.ticket >= books.meter.starts_at
    if is_reset:
        books.reset()
    _enter(books, id, changes.amount, NEVER if is_reset else changes.ticket)


def _enter(books: Books, id: int, amount: int, time: int) -> None:
    if amount < 0:
        books.refund(id, -amount, time)
    else:
        books.enter(id, 0 if books.may_have_forgotten(time) else amount, time)


def _name(charge: Charge) -> bytes:
    return _NOTE + (charge.limit.tag + charge.who).encode()


def _read(note: bytes) -> tuple[dict[str, Any], bytes]:
    line, _, books = note.partition(b"\n")
    return json.loads(line), books
