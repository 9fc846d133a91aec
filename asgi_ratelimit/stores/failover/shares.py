"""This host's share of each budget, for while the store is away.

The standby keeps each whole budget, as the store would have it. The host's part is a second budget
beside that, which starts from its share of what the whole has left.

`fallback_share` fixes the share. Without it, hosts count themselves through the store, and each
keeps a record of its own use of every budget. Of H hosts, each has 1/2H of any budget, which adds
up to a half. The other half goes by use:

- A host that has served all of the budget's recent use takes that whole half. Only one host can
  believe this of itself, since any later one sees the first one's use.
- Any other host takes its own fraction of the use, but at most 1/H, of that half. The cap is there
  because hosts saw the budget at different times, so their fractions can add up to more than 1.

So the shares add up to about 1 for a caller whom the hosts knew, and never to more than 1.5.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from math import ceil
from secrets import token_hex
from typing import Any, Final

from ...core.limit import Limit
from ...core.step import CHARGE, NEWEST_TICKET, Charge, Op, QuotaVerdict, Verdict
from ...core.units import LONGEST_WAIT, MINUTE, NEVER, SECOND
from ...runtime.clock import Clock, Stopwatch
from ...runtime.io import IO
from ...runtime.log import Log
from ..contract import Note, Notes, StoreError, Unsupported
from ..ledger import Ledger
from .quotas import QuotaCopies

# The name of the store's note and of the standby's. The 1 is the version of their formats.
_HOSTS: Final = "hosts/1"
_CENSUS_INTERVAL: Final = SECOND
# After its last charge, a process counts this many times more, and then leaves the store alone.
_COUNTS_WHEN_IDLE: Final = 2
_SIGNING_INTERVAL: Final = MINUTE
# A host is counted for this long after it last signed, since a quiet one may yet get requests.
_HOST_LIFETIME: Final = 15 * MINUTE


class Census:
    """Counts the hosts that charge one store.

    The store's note is a JSON object of each host's id and the Unix time at which it last signed.
    The standby's note holds this host's id and the last count, so its processes are one host, and
    one that starts during an outage still knows the count.
    """

    def __init__(self, notes: Notes, own_notes: Notes, clock: Clock, log: Log) -> None:
        self._notes = notes
        self._own_notes = own_notes
        self._clock = clock
        self._log = log
        self._since_last: Stopwatch | None = None
        self._counts_due = 0
        self._host: str | None = None

    def note_charge(self) -> None:
        """A process that only looks at budgets is no host."""
        self._counts_due = 1 + _COUNTS_WHEN_IDLE

    async def leave(self, io: IO) -> None:
        """Stop being counted. Any other process of this host signs again at its next count."""
        host, self._host, self._counts_due = self._host, None, 0
        if host is not None:
            with suppress(StoreError):
                await self._sign(io, host, 0)

    async def take(self, io: IO) -> None:
        """Sign the store's note and count who else has, if that is due."""
        is_early = self._since_last is not None and self._since_last.elapsed() < _CENSUS_INTERVAL
        if is_early or not self._counts_due:
            return
        self._counts_due -= 1
        self._since_last = Stopwatch(self._clock)
        host, now = await self._note_count(io, None), self._clock.epoch()
        try:
            [text] = await self._notes.read(io, [_HOSTS])
            if now - _live_hosts(text, now).get(host, 0) > _SIGNING_INTERVAL:
                text = await self._sign(io, host, now)
        except Unsupported as error:
            message = (
                "hosts cannot count themselves through this store (%s), so in an outage each "
                "admits a whole limit; set fallback_share to 1 divided by the number of hosts"
            )
            self._log.once("census", logging.WARNING, message, error)
        except StoreError:
            pass  # the last count stands
        else:
            self._host = await self._note_count(io, len(_live_hosts(text, now)))

    async def _sign(self, io: IO, host: str, at: int) -> str:
        """A time of 0 takes the host off the note."""

        def sign(text: str) -> Note:
            hosts = _live_hosts(text, self._clock.epoch()) | {host: at}
            return Note(json.dumps({x: time for x, time in hosts.items() if time}), _HOST_LIFETIME)

        return await self._notes.update(io, _HOSTS, sign)

    async def _note_count(self, io: IO, count: int | None) -> str:
        """Keep the count, if there is one, in the standby's note. Returns this host's id."""

        def update(text: str) -> Note:
            note: dict[str, Any] = json.loads(text) if text else {"id": token_hex(6), "count": 1}
            if count is not None:
                # It falls by one at a time, since after an outage the others have yet to sign.
                note["count"] = max(count, note["count"] - 1, 1)
            return Note(json.dumps(note), NEVER)

        return str(json.loads(await self._own_notes.update(io, _HOSTS, update))["id"])


def _live_hosts(text: str, now: int) -> dict[str, int]:
    try:
        signed = json.loads(text).items()
        return {host: at for host, at in signed if abs(now - at) < _HOST_LIFETIME}
    except (ValueError, TypeError, AttributeError):  # empty, or not ours: it is written afresh
        return {}


@lru_cache(maxsize=16)
def _count_in(note: bytes | None) -> int:
    return int(json.loads(note)["count"]) if note else 1


class Shares:
    """A view of the standby, for the length of one transaction."""

    def __init__(
        self, ledger: Ledger[Any], now: int, fixed: float | None, quotas: QuotaCopies
    ) -> None:
        self._ledger = ledger
        self._quotas = quotas
        self._now = now
        self._fixed = fixed
        self._hosts = 1 if fixed else _count_in(ledger.table.note(_HOSTS.encode()))
        # Whether this host has less than the whole of a budget.
        self.are_split = fixed != 1 if fixed else self._hosts > 1

    def of(self, charge: Charge) -> float:
        even = 1 / self._hosts
        if self._fixed or charge.limit.algorithm.holds_slots:
            return self._fixed or even
        if charge.limit.algorithm.follows_calendar:
            copy = self._quotas.find(charge)
            own, used = (copy.own_use, copy.meter.used) if copy else (0, 0)
        else:
            own, used = self._use_of_rate(charge)
        if used <= 0:
            return even / 2
        # One request says nothing of where the next will go, so the first is left out.
        by_use = 1 if own >= used else min(even, max(0, own - 1) / used)
        return (even + by_use) / 2

    def note_own_use(self, charge: Charge, amount: int, at: int) -> None:
        """For what the store has admitted or given back of a rate, at this host's request."""
        if self._fixed or not amount:
            return
        own = [Charge(_beside(charge.limit, "use"), charge.who, amount, 0, NEWEST_TICKET)]
        # It nearly always fits, and a charge is several times as quick as an adjustment.
        if amount < 0 or not self._ledger.step(CHARGE, own, at).verdicts[0].ticket:
            self._ledger.step(Op.ADJUST, own, at)

    def forget_own_use(self, charges: Sequence[Charge]) -> None:
        self._ledger.step(Op.RESET, list(map(_own_use, charges)), self._now)

    def _use_of_rate(self, charge: Charge) -> tuple[int, int]:
        """This host's and everyone's, as of the store's last answer: the two do not drain alike."""
        heard_at = self._ledger.written_at(charge)
        if heard_at is None or not self._used(charge, self._now):
            return 0, 0
        return self._used(_own_use(charge), heard_at), self._used(charge, heard_at)

    def _used(self, charge: Charge, at: int) -> int:
        [verdict] = self._ledger.step(Op.PEEK, [replace(charge, amount=1)], at).verdicts
        return verdict.used


def _own_use(charge: Charge) -> Charge:
    return Charge(_beside(charge.limit, "use"), charge.who)


@lru_cache(maxsize=4096)
def _beside(limit: Limit, what: str) -> Limit:
    """The same limit, with a budget of its own. Plans share a quota's budget, and so this one."""
    name = limit.budget if limit.algorithm.follows_calendar else limit.stored_as or limit.name
    return replace(
        limit,
        name=f"{name} (this host's {what})",
        stored_as=None,
        in_plan=False,
        has_default_algorithm=False,
    )


def part_of(charge: Charge, share: float) -> Charge:
    return replace(charge, limit=_part_of(charge.limit, share))


def starting_level(whole: Verdict, share: float) -> Verdict:
    """A part's first level: its share of what the whole has left, and at least 1 of that."""
    part, least = part_of(whole.charge, share), min(1, whole.remaining)
    left = whole.remaining * part.limit.capacity // (whole.charge.limit.capacity or 1)
    return Verdict(part, 0, max(least, left), whole.reset_after)


def as_whole(part: Verdict, charge: Charge) -> Verdict:
    """A cost that is too much for this host's part will fit when the store is back."""
    fits_whole = part.wait == NEVER and max(charge.amount, 1) <= charge.limit.capacity
    return replace(part, charge=charge, wait=charge.max_wait + SECOND if fits_whole else part.wait)


def as_whole_quota(part: QuotaVerdict, whole: QuotaVerdict) -> QuotaVerdict:
    """The part's decision with the whole's meter. `whole` is a look at the same charge."""
    fits_whole = part.wait and not whole.wait
    wait = whole.charge.max_wait + SECOND if fits_whole else part.wait and whole.wait
    return replace(
        whole,
        wait=wait,
        remaining=part.remaining,
        ticket=part.ticket,
        awaits_settling=part.awaits_settling,
        meter=replace(whole.meter, reserved=part.meter.reserved),
    )


def exactly(share: float) -> Fraction:
    return Fraction(share).limit_denominator(1_000_000)


@lru_cache(maxsize=4096)
def _part_of(limit: Limit, share: float) -> Limit:
    """Rounded down, but never to nothing. A rate of less than one is one in a longer period."""
    exact = exactly(share)
    count, capacity = (n and max(1, int(n * exact)) for n in (limit.count, limit.capacity))
    if limit.algorithm.holds_slots:  # a part of the slots is only a lower cap on the same ones
        return replace(limit, count=count, capacity=capacity)
    period = limit.period
    if 0 < limit.count * exact < 1 and not limit.algorithm.follows_calendar:
        period = min(ceil(period / (limit.count * exact)), LONGEST_WAIT)
    part, overage = _beside(limit, "part"), int(limit.overage * exact)
    return replace(part, count=count, period=period, capacity=capacity, overage=overage)
