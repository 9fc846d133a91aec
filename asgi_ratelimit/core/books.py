"""A quota's books: its grants, its alerts, and what was spent on each day.

A charge changes only the meter (`core.meter`), whose size does not grow with the books. Anything
else is a posting: open the books with their meter, change them, and store both. That happens when a
day ends or a grant expires, and for a grant, a correction, a reset or a recovery. It is this code
on every store.

Spending is written in lines, which is what makes recovery safe. The meter counts into the open
line, and a new one is opened for each day and for each run of the server. So a line has one writer,
and of two copies the later is right. What is entered under an id, such as a correction or a host's
journal, is a line of its own.

To take in a copy that a host remembers is to keep the later of each line, and every grant by its
id. A store that lost nothing is unchanged by it. After a loss, what was spent since is in a new
line, so the two sides add up.

The stored form is a format byte, and then compressed JSON.
"""

import json
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from hashlib import sha256
from operator import attrgetter
from struct import Struct, error, iter_unpack, unpack_from
from typing import Final, NamedTuple

from .limit import UNLIMITED, Limit
from .meter import HISTORY, Meter, kept_for
from .periods import UNKNOWN_SCHEDULE, Schedule
from .units import DAY, HOUR, MINUTE, NEVER

_FORMAT: Final = b"\x01"
MOST_LIVE_GRANTS: Final = 1000
# The ids of this many grants are remembered after they are spent or have expired.
_MOST_PAST_GRANTS: Final = 1000
# For this long an id is remembered, since a webhook may be retried for days. Older lines of one day
# are joined.
_KEPT_FOR_RETRIES: Final = 31 * DAY
# In place of the size at which an alert was delivered.
_ARMED: Final = -1
# A copy is opened under this run, so that it cannot close a line as its writer would.
_NO_RUN: Final = -1


@dataclass(slots=True)
class Line:
    # 0 for one that joins old lines.
    id: int
    # The time of its last change.
    version: int
    # The day in which history shows it.
    start: int
    end: int
    # When it was spent, and the period around that time.
    since: int
    period_start: int
    period_end: int
    # Of the limit, which a change of plan must not change in history.
    name: str
    included: int = 0
    granted: int = 0
    overage: int = 0
    # How `granted` is divided among the grants, by id.
    draws: dict[int, int] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.included or self.granted or self.overage or any(self.draws.values()))


@dataclass(slots=True)
class Grant:
    # A rollover's is its period's start, negated.
    id: int
    amount: int
    expires_at: int
    # If so, its expiry moves with the period's end.
    ends_with_period: bool = False
    # By lines that have left the history.
    spent_long_ago: int = 0


_numbers_of_line: Final = attrgetter(*(each.name for each in fields(Line) if each.name != "draws"))
_fields_of_grant: Final = attrgetter(*(each.name for each in fields(Grant)))


class Former(NamedTuple):
    """A quota as releases before 0.3 stored it.

    It is read and left as it is, since workers of such a release may still be writing it.
    """

    starts_at: int
    ends_at: int
    schedule_id: int
    used: int
    granted: int
    alerted: tuple[int, ...]
    grant_ids: tuple[int, ...]

    @classmethod
    def unpack(cls, packed: bytes, number: str) -> "Former | None":
        """`number` is the struct code of its numbers, which were doubles on Redis."""
        head = Struct(f"<5{number}H")
        try:
            *numbers, alerts = head.unpack_from(packed)
            starts_at, ends_at, schedule_id, used, granted = whole = [*map(int, numbers)]
            alerted = unpack_from(f"<{alerts}H", packed, head.size)
            ids = tuple(
                int(x) for (x,) in iter_unpack(f"<{number}", packed[head.size + 2 * alerts :])
            )
        except (error, ValueError, OverflowError):
            return None
        if not all(0 <= each <= NEVER for each in whole):
            return None
        return cls(starts_at, ends_at, schedule_id, used, granted, alerted, ids)


class _Taken(NamedTuple):
    """The figures of a `Former` record when the books last took from it."""

    starts_at: int = 0
    used: int = 0
    granted: int = 0
    taken_at: int = 0


class _Alert(NamedTuple):
    changed_at: int
    # The quota's size when it was delivered, or _ARMED.
    size: int


class Stored(NamedTuple):
    """What a store has of one quota."""

    meter: Meter | None
    books: bytes | None = None
    former: Former | None = None


class Books:
    """Opened at one moment, for one posting. A method's `id` is 0 if there is none."""

    def __init__(
        self, stored: Stored, limit: Limit, who: str, schedule: Schedule, time: int, run: int
    ) -> None:
        self._limit, self._who, self._schedule, self._time = limit, who, schedule, time
        self._run = run
        self.lines: list[Line] = []
        self.grants: dict[int, Grant] = {}
        # By share.
        self.alerts: dict[int, _Alert] = {}
        self.reset_at = 0
        # Refunds whose charges were not here. A host may yet restore those.
        self._unmatched = 0
        self._taken = _Taken()
        if stored.meter is not None and time < stored.meter.expires_at:
            self.meter = replace(stored.meter)
            if stored.books and stored.books.startswith(_FORMAT):
                with suppress(zlib.error, ValueError):  # corrupt books are read as empty
                    self._unpack(stored.books)
        else:
            self.meter = Meter.fresh(limit, who, schedule, time, run)
            if (former := stored.former) is not None and time < former.ends_at:
                self._use_period(former.starts_at, former.ends_at, former.schedule_id)
        # The meter's `written_at` as it was found, unless a restart may have lost a later one.
        self.last_change = self.meter.written_at if self.meter.run == run else 0
        self._stamp = max(time, self.meter.written_at + 1)
        self._open = self._line_of_meter()
        # The meter knows the plan that it was last charged under only by its allowance.
        if self.meter.allowance != limit.capacity:
            if not self._open.version:
                self._open.name = f"{self.meter.allowance}/{limit.period_name}"
        elif self._open.is_empty and schedule.id != UNKNOWN_SCHEDULE:  # or the plan may be a guess
            self._open.name = limit.name
        if self._open.version <= self.meter.written_at:
            self._post_meter(self.meter.edition)
        self._open.version = max(self._open.version, self.meter.written_at)
        self._total()
        if stored.former is not None:
            self._take_former(stored.former)
        self._catch_up()

    def close(self) -> tuple[Meter, bytes]:
        """The meter and the packed books, to be stored together."""
        meter, time = self.meter, self._time
        meter.draw(0)
        self._post_meter(time)
        self._arm_alerts()
        live = self._live_grants(time)
        # A refund can bring back what the open line drew, without a posting.
        drawn = [x for x in self.grants.values() if self._open.draws.get(x.id, 0) > 0]
        expiries = [grant.expires_at for grant, _ in live]
        expiries += [grant.expires_at for grant in drawn if time < grant.expires_at]
        meter.valid_until = min([meter.day_end, *expiries])
        if time < self._taken.taken_at + HOUR:  # workers may still be writing the former record
            meter.valid_until = min(meter.valid_until, time + MINUTE)
        meter.lasting_credit = sum(left for x, left in live if x.expires_at > meter.ends_at)
        meter.needed_until = max([meter.ends_at, *expiries])
        kept = max(kept_for(self._who), _KEPT_FOR_RETRIES if self.grants else 0)
        meter.expires_at = min(meter.needed_until + kept, NEVER)
        meter.edition = meter.written_at = self._open.version = self._stamp + 1
        return meter, self._pack()

    def _pack(self) -> bytes:
        lines = [(*_numbers_of_line(line), [*line.draws.items()]) for line in self.lines]
        grants = [*map(_fields_of_grant, self.grants.values())]
        saved = [lines, grants, [*self.alerts.items()], self.reset_at, self._unmatched, self._taken]
        return _FORMAT + zlib.compress(json.dumps(saved, separators=(",", ":")).encode(), 1)

    def _unpack(self, packed: bytes) -> None:
        saved = json.loads(zlib.decompress(packed[1:]))
        lines, grants, alerts, self.reset_at, self._unmatched, taken = saved
        self.lines = [Line(*numbers, draws=dict(draws)) for *numbers, draws in lines]  # type: ignore[misc]
        self.grants = {each[0]: Grant(*each) for each in grants}
        self.alerts = {share: _Alert(*alert) for share, alert in alerts}
        self._taken = _Taken(*taken)

    # Entries

    def adopt(self) -> None:
        """Count by the limit that these books were opened for, and not the one last charged."""
        self.meter.adopt(self._limit)

    def grant(self, id: int, amount: int, expires_at: int | None) -> str | None:
        """None expires with the period. Returns why it cannot be made, if it cannot."""
        if id in self.grants:
            return None
        live = [grant for grant, _ in self._live_grants(self._time)]
        if expires_at is None:
            alike = [grant for grant in live if grant.ends_with_period]
            if len(alike) >= MOST_LIVE_GRANTS:  # nothing tells them apart, so they can be joined
                alike[0].amount, amount = min(alike[0].amount + amount, UNLIMITED), 0
        elif sum(not grant.ends_with_period for grant in live) >= MOST_LIVE_GRANTS:
            return (
                f"this caller has {MOST_LIVE_GRANTS:,} unspent grants with an expiry of their own, "
                "which is the most; give fewer and larger ones"
            )
        id = id or self._new_id()
        for line in self.lines:
            if line.draws.pop(id, 0):  # it drew on a forgotten grant that had the same id
                line.version += 1
        self.grants[id] = Grant(id, amount, expires_at or self.meter.ends_at, expires_at is None)
        self._total()
        return None

    def enter(self, id: int, amount: int, since: int = NEVER) -> None:
        """Spend an amount or, if it is negative, give back what there is of it.

        History shows it today, but it counts towards the period that holds `since`.
        """
        if not (id and self.has_entry(id)):
            self._write(id, amount, since)

    def refund(self, id: int, amount: int, since: int) -> None:
        """Give back what was charged at `since`, which is NEVER if that is not known.

        The charge may have been entered late, or by a clock that differs a little. So what its own
        period lacks comes off the others that have changed since, latest first.
        """
        if id and self.has_entry(id):
            return
        amount += self._write(id, -amount, since)
        # Closing a line raises its version, but it takes no spending after its day.
        earliest = 0 if since == NEVER else since - MINUTE
        changed = [x for x in self.lines if min(x.version, x.end) >= earliest]
        for period in sorted(set(map(self._period_of, changed)), reverse=True):
            if amount:
                amount += self._write(0, -amount, period)
        self._unmatched += amount

    def days(self) -> list[Line]:
        """The history, oldest first, with the lines of each day joined."""
        days: dict[int, Line] = {}
        for line in self.lines:
            if line.end > self._time - HISTORY:
                days[line.start] = _joined(days[line.start], line) if line.start in days else line
        return [
            day for _, day in sorted(days.items()) if day.included or day.granted or day.overage
        ]

    def has_entry(self, id: int) -> bool:
        return any(line.id == id for line in self.lines)

    def may_have_forgotten(self, since: int) -> bool:
        """Whether an entry that was made after that time may have lost its id."""
        return any(not line.id and line.end > since for line in self.lines)

    def reset(self) -> None:
        """Count from nothing again. History stays, and this period's top-ups are whole again."""
        self._open_line()
        self.reset_at = self.meter.counts_from = self._stamp
        self.meter.debt = 0
        self._total()

    def note_alert(self, share: int, size: int, counts_from: int) -> None:
        """`size` and `counts_from` are those of the meter that showed the alert to be due."""
        if counts_from == self.meter.counts_from:
            self.alerts[share] = _Alert(self._stamp, size)

    # Keeping the meter and the lines in step

    def _write(self, id: int, amount: int, since: int) -> int:
        """Returns how much of the amount was entered."""
        is_past = since < self.meter.counts_from
        meter = self._meter_at(since) if is_past else self.meter
        line = self._open
        if id or is_past:
            line = replace(
                line, id=id or self._new_id(), included=0, granted=0, overage=0, draws={}
            )
            line.version, line.since = self._stamp, since if is_past else self._stamp
            line.period_start, line.period_end = meter.starts_at, meter.ends_at
            self.lines.append(line)
        before = meter.included, meter.granted, meter.overage
        if amount >= 0:
            meter.draw(amount)
        else:
            meter.other_included = meter.other_granted = meter.other_overage = 0
            meter.give_back(-amount)
        entered = meter.used - sum(before)
        line.included += meter.included - before[0]
        line.granted += meter.granted - before[1]
        line.overage += meter.overage - before[2]
        self._divide_among_grants(line, since if is_past else self._time)
        if id and not is_past and min(line.included, line.granted, line.overage) < 0:
            # That may have come out of the open line, where a refund would find it again.
            self._open_line()
        self._total()
        return entered

    def _line_of_meter(self) -> Line:
        """The open line, which is added if it is new."""
        meter = self.meter
        id = meter.run * (NEVER + 1) + meter.line
        line = next((each for each in reversed(self.lines) if each.id == id), None)
        if line is None:
            day, period = (meter.day_start, meter.day_end), (meter.starts_at, meter.ends_at)
            self.lines.append(line := Line(id, 0, *day, meter.line, *period, self._limit.name))
        return line

    def _post_meter(self, as_of: int) -> None:
        """Write the meter's spending into the open line. Its grants were all live at `as_of`."""
        meter, line = self.meter, self._open
        line.included = meter.included - meter.other_included
        line.granted = meter.granted - meter.other_granted
        line.overage = meter.overage - meter.other_overage
        self._divide_among_grants(line, as_of)

    def _total(self) -> None:
        """Work the meter's totals out from the lines and the grants."""
        meter, line = self.meter, self._open
        line.since = max(line.since, meter.counts_from)
        meter.included, meter.granted, meter.overage = _sums(self._counted())
        meter.other_included = meter.included - line.included
        meter.other_granted = meter.granted - line.granted
        meter.other_overage = meter.overage - line.overage
        meter.credit = sum(left for _, left in self._live_grants(self._time))

    def _counted(self) -> list[Line]:
        return [line for line in self.lines if line.since >= self.meter.counts_from]

    def _period_of(self, line: Line) -> int:
        """A time in the period that it counts towards. NEVER for the running one."""
        return NEVER if line.since >= self.meter.counts_from else line.period_start

    def _left(self) -> list[tuple[Grant, int]]:
        """Each grant with what is left of it, the soonest to expire first."""
        if not self.grants:
            return []
        ever = _drawn_by(self.lines)
        since_reset = _drawn_by(x for x in self.lines if x.since >= self.reset_at)
        return [
            (x, x.amount - x.spent_long_ago - (since_reset if x.ends_with_period else ever)[x.id])
            for x in sorted(self.grants.values(), key=lambda grant: grant.expires_at)
        ]

    def _live_grants(self, time: int) -> list[tuple[Grant, int]]:
        return [(x, left) for x, left in self._left() if left > 0 and time < x.expires_at]

    def _divide_among_grants(self, line: Line, as_of: int) -> None:
        rest = line.granted - sum(line.draws.values())
        if rest > 0:
            for grant, left in self._live_grants(as_of):
                line.draws[grant.id] = line.draws.get(grant.id, 0) + min(rest, left)
                if (rest := rest - left) <= 0:
                    break
        elif rest < 0:  # back to what this line drew on, and then to what its period did
            period = [x for x in self.lines if self._period_of(x) == self._period_of(line)]
            for lines in ([line], period):
                drawn = _drawn_by(lines)
                for grant, _ in reversed(self._left()):
                    if (part := min(-rest, drawn[grant.id])) > 0:
                        line.draws[grant.id] = line.draws.get(grant.id, 0) - part
                        rest += part

    def _meter_at(self, since: int) -> Meter:
        """A stand-in for the meter of a period that has ended or been reset."""
        past = [line for line in self.lines if line.since < self.meter.counts_from]
        lines = [line for line in past if line.period_start <= since < line.period_end]
        _, start, end, _ = self._schedule.around(since)
        meter = replace(self.meter, debt=0, starts_at=start, ends_at=end)
        if lines:
            meter.starts_at, meter.ends_at = lines[0].period_start, lines[0].period_end
        meter.included, meter.granted, meter.overage = _sums(lines)
        meter.credit = sum(left for _, left in self._live_grants(since))
        return meter

    def _new_id(self) -> int:
        """Unlike a caller's id or a line's, and any that another run could make."""
        self._stamp += 1
        return (self.meter.run + 2**32) * (NEVER + 1) + self._stamp

    # Time passing

    def _catch_up(self) -> None:
        meter, schedule, time = self.meter, self._schedule, self._time
        if time >= meter.ends_at:
            self._begin_period()
        elif schedule.id not in (meter.schedule_id, UNKNOWN_SCHEDULE):
            ends_at = schedule.around(max(time, meter.starts_at)).end
            self._use_period(meter.starts_at, ends_at, schedule.id)
        if time >= meter.day_end:
            _, start, end, _ = schedule.day_around(time)
            meter.day_start = max(start, meter.starts_at, meter.day_end)
            meter.day_end = min(end, meter.ends_at)
            self._open_line()
            self._forget_the_old()
        elif self._run != meter.run or time >= meter.valid_until:
            self._open_line()  # when a grant expires, this keeps a refund from reviving it
        self._total()

    def _begin_period(self) -> None:
        meter, schedule = self.meter, self._schedule
        _, start, end, _ = schedule.around(self._time)
        was_idle = start > meter.ends_at  # for the whole of the last period
        unused = meter.allowance - (0 if was_idle else meter.included + meter.debt)
        meter.starts_at = meter.counts_from = max(start, meter.ends_at)
        meter.ends_at, meter.schedule_id, meter.debt = end, schedule.id, 0
        if meter.rollover:  # even none is noted, so that no copy can put more in its place
            id, rollover = -meter.starts_at, max(0, min(meter.rollover, unused))
            self.grants.setdefault(id, Grant(id, rollover, end, ends_with_period=True))

    def _use_period(self, starts_at: int, ends_at: int, schedule_id: int) -> None:
        """Move the running period, with its usage and its top-ups."""
        meter = self.meter
        for grant in self.grants.values():
            if grant.ends_with_period and grant.expires_at == meter.ends_at:
                grant.expires_at = ends_at
        for line in self.lines:
            if line.period_end == meter.ends_at:
                line.period_start, line.period_end = starts_at, ends_at
                line.end = min(line.end, ends_at)
                if line.start < starts_at <= line.since < line.end:
                    line.start = starts_at
        meter.starts_at, meter.ends_at, meter.schedule_id = starts_at, ends_at, schedule_id
        meter.counts_from = max(starts_at, self.reset_at)
        meter.day_end = min(meter.day_end, ends_at)
        meter.day_start = min(max(meter.day_start, starts_at), meter.day_end)

    def _open_line(self) -> None:
        self._stamp += 1
        if self._run == self.meter.run:
            # Its own writer has closed it. Redis moves charges that arrive during the posting to
            # the new line, so no copy that has them in this one may count as later.
            self._open.version = self._stamp + DAY
        self.meter.run, self.meter.line = self._run, self._stamp
        self._open = self._line_of_meter()

    def _forget_the_old(self) -> None:
        time, counts_from = self._time, self.meter.counts_from
        kept: dict[object, Line] = {}
        for line in self.lines:
            if line.end <= time - HISTORY and line.since < counts_from:
                for id, amount in line.draws.items():
                    if id in self.grants:
                        self.grants[id].spent_long_ago += amount
            elif line.end > time - _KEPT_FOR_RETRIES:
                kept[line.id] = line
            else:
                day = line.start, line.period_start, line.since >= counts_from
                kept[day] = _joined(kept[day], line) if day in kept else line
        self.lines = list(kept.values())
        live = {grant.id for grant, _ in self._live_grants(time)}
        past = [id for id, x in self.grants.items() if time < x.expires_at + _KEPT_FOR_RETRIES]
        remembered = live.union([id for id in past if id not in live][-_MOST_PAST_GRANTS:])
        self.grants = {id: grant for id, grant in self.grants.items() if id in remembered}

    def _arm_alerts(self) -> None:
        """An alert is due again in a new period, and when a higher ceiling puts the caller below
        its share."""
        meter = self.meter
        self.alerts = {
            x: alert for x, alert in self.alerts.items() if alert.changed_at >= meter.counts_from
        }
        for share, (changed_at, size) in self.alerts.items():
            if size != _ARMED and meter.size > size:
                if meter.has_reached(share):
                    self.alerts[share] = _Alert(changed_at, meter.size)
                else:
                    self.alerts[share] = _Alert(self._stamp, _ARMED)
        meter.alerted = tuple(sorted(x for x, (_, size) in self.alerts.items() if size != _ARMED))
        seen = 0 if meter.alerted_under == NEVER else meter.alerted_under
        meter.alerted_under = max(seen, meter.allowance) if meter.alerted else NEVER

    # Recovery

    def take_in(self, remembered: Stored) -> None:
        """Restore from a host's copy whatever these books have lost."""
        if remembered.meter is None or self._time >= remembered.meter.expires_at:
            return
        ours, copied_at = self.meter, remembered.meter.written_at
        copy = Books(remembered, self._limit, self._who, self._schedule, self._time, _NO_RUN)
        theirs = copy.meter
        self._stamp = max(self._stamp, theirs.written_at + 1)
        is_new = all(line.since > copied_at for line in self.lines)
        if is_new or ours.schedule_id == UNKNOWN_SCHEDULE != theirs.schedule_id:
            dated = ours if ours.schedule_id != UNKNOWN_SCHEDULE else theirs
            self._use_period(theirs.starts_at, dated.ends_at, dated.schedule_id)
        if theirs.starts_at != remembered.meter.starts_at and not is_new:
            copy.grants.pop(-theirs.starts_at, None)  # a rollover that only the copy worked out
        for grant in copy.grants.values():
            known = self.grants.setdefault(grant.id, grant)
            # A rollover is smaller in the copy that knew of more spending.
            known.amount = (min if grant.id < 0 else max)(known.amount, grant.amount)
            known.spent_long_ago = max(known.spent_long_ago, grant.spent_long_ago)
        for share, alert in copy.alerts.items():
            self.alerts[share] = max(alert, self.alerts.get(share, alert))
        self.reset_at = max(self.reset_at, copy.reset_at)
        ours.counts_from = max(ours.starts_at, self.reset_at)
        self._total()

        spent = [line for line in self.lines if not line.is_empty]
        # A line with a negative id was only opened to read the copy; see _NO_RUN.
        offered = [x for x in copy.lines if x.id >= 0 and x.id != self._open.id]
        self.lines = _merged(self.lines, offered, self._time - _KEPT_FOR_RETRIES)
        if not is_new and spent == [line for line in self.lines if not line.is_empty]:
            return
        if all(line.version < copied_at for line in spent):  # the copy knows the caller's plan
            ours.allowance, ours.most_overage = theirs.allowance, theirs.most_overage
            ours.rollover = theirs.rollover
        most_included = max(ours.allowance, ours.included, theirs.included)
        if theirs.counts_from == ours.counts_from:
            ours.debt = max(ours.debt, theirs.debt)
        self._total()
        ours.debt = min(ours.debt, max(0, ours.overage))
        self._owe_what_was_drawn_twice(most_included)
        restored = sum(_sums(self.lines)) - sum(_sums(spent))
        unmatched = max(self._unmatched, copy._unmatched)
        due = max(0, min(unmatched, restored))
        self._unmatched = unmatched - due
        if due:
            self.refund(0, due, NEVER)

    def _owe_what_was_drawn_twice(self, most_included: int) -> None:
        """Both sides of a loss may have spent the same allowance or grant."""
        line = self._open
        owed = max(0, self.meter.included - most_included)
        line.included -= owed
        for grant, left in self._left():
            if left < 0 and self._time < grant.expires_at:
                line.draws[grant.id] = line.draws.get(grant.id, 0) + left
                line.granted += left
                owed -= left
        line.overage += owed
        self.meter.debt += owed
        self._total()

    # The former record

    def _take_former(self, former: Former) -> None:
        """Take what has been added to it since the last posting, as a rolling deploy may do."""
        if self._time < former.ends_at + _KEPT_FOR_RETRIES:
            for id in former.grant_ids:
                self.grants.setdefault(id, Grant(id, 0, former.ends_at))
        starts_at, used, granted, taken_at = self._taken
        if starts_at != former.starts_at:
            used = granted = taken_at = 0
        elif (used, granted) == (former.used, former.granted):
            return
        if self._time < min(former.ends_at, self.meter.ends_at):
            self._taken = _Taken(former.starts_at, former.used, former.granted, self._time)
            # Both sides of a loss give the same take the same id, so that it counts once.
            id = entry_id(f"former {former.starts_at} {taken_at}")
            if former.granted > granted:
                self.grant(id, former.granted - granted, None)
            self.enter(id, former.used - used)
            for share in former.alerted:
                self.alerts.setdefault(share, _Alert(self._stamp, self.meter.size))


def entry_id(text: str) -> int:
    """A digest from 1 to NEVER, by which books know a grant or an entry."""
    return int.from_bytes(sha256(text.encode("utf-8", "surrogatepass")).digest()) % NEVER + 1


def _sums(lines: list[Line]) -> tuple[int, int, int]:
    return (
        sum(line.included for line in lines),
        sum(line.granted for line in lines),
        sum(line.overage for line in lines),
    )


def _drawn_by(lines: Iterable[Line]) -> Counter[int]:
    """By grant."""
    drawn: Counter[int] = Counter()
    for line in lines:
        for id, amount in line.draws.items():
            drawn[id] += amount
    return drawn


def _joined(first: Line, second: Line) -> Line:
    line = replace(first, id=0, draws=dict(_drawn_by([first, second])))
    line.version, line.end = max(first.version, second.version), min(first.end, second.end)
    line.included, line.granted, line.overage = _sums([first, second])
    return line


def _merged(ours: list[Line], theirs: list[Line], joined_until: int) -> list[Line]:
    """The later copy of each line, or else ours.

    A day that had ended by `joined_until` may have lost its lines' ids, so it is taken as a whole.
    """

    def by_part(lines: list[Line]) -> dict[tuple[bool, int], list[Line]]:
        parts: dict[tuple[bool, int], list[Line]] = {}
        for line in lines:
            is_old = line.end <= joined_until
            parts.setdefault((is_old, line.start if is_old else line.id), []).append(line)
        return parts

    def rank(part: list[Line]) -> tuple[int, int]:
        """An entry that was made on both sides stays in its first day, which may be invoiced."""
        return -part[0].start, max(line.version for line in part)

    parts = by_part(ours)
    for key, part in by_part(theirs).items():
        parts[key] = max(parts.get(key, part), part, key=rank)
    return [line for part in parts.values() for line in part]
