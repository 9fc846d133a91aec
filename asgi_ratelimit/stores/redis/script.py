"""The Lua script: how a step is put to it, and how its reply is read.

Quotas on Redis: a step's exchange with the script, and the sweep of those that have expired.

The script keeps the meter, and Python the books. When a step needs the books, the script does
nothing and sends them. The step then goes again with a posting, which the script takes only if
nobody else has posted meanwhile. So a caller's first charge of a day takes two round trips.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from secrets import randbits
from struct import Struct
from typing import Any, Final

from ...core.algorithms import ALGORITHMS, GCRA
from ...core.algorithms.quota import (
    Posting,
    look_at,
    post,
    report_on,
    schedule_of,
    verdict_on,
    wait_for,
)
from ...core.books import Stored
from ...core.former import Former
from ...core.limit import FORMER_DEFAULT, Limit
from ...core.meter import Meter, kept_for
from ...core.periods import Boundaries
from ...core.step import CHARGE, Charge, Claimant, Op, Outcome, QuotaVerdict, Verdict, level_of
from ...core.units import LONGEST_WAIT, MAX_AMOUNT, MILLISECOND, NEVER, SECOND
from ...runtime.clock import Clock, Stopwatch
from ...runtime.io import IO
from ..contract import Editions, Missed, StoreError
from .client import RedisClient
from .connection import Command, digest_of
from .node import Node
from .shared import lua_source

# The delay in the reply to a step that was refused.
_REFUSED = -1
_ROOMY = Limit("trial", MAX_AMOUNT, MILLISECOND, MAX_AMOUNT, GCRA)


def _source(main: str, *shared: str) -> str:
    """`shared` are the files, besides the rates', that the main one needs."""
    names = {x.lua_code: x.lua_name for x in ALGORITHMS.values() if not x.follows_calendar}
    table = ", ".join(f"{code} = {name}" for code, name in names.items())
    # Inside a function, so that a step that needs none of them builds none.
    algorithms = [
        "local function build_algorithms()",
        *(lua_source(x) for x in ["arithmetic", "fair", *names.values()] if x not in shared),
        f"return {{ {table}, open_roster = open_roster }} end",
    ]
    return "\n".join([*map(lua_source, ["common", *shared]), *algorithms, lua_source(main)])


SOURCE = _source("step", "reservations", "quota")
REPLAY_SOURCE = _source("replay")


class Script:
    def __init__(self) -> None:
        self.source = SOURCE
        self._sha = digest_of(self.source)

    def command(self, keys: Sequence[str], arguments: Sequence[str | bytes]) -> Command:
        return ("EVALSHA", self._sha, str(len(keys)), *keys, *arguments)

    def in_full(self, command: Command) -> Command:
        """The same call with the script's text, for a server that does not have it yet."""
        _, _, *after_the_digest = command
        return ("EVAL", self.source, *after_the_digest)

    def trial(self, key: str) -> Command:
        """A real charge that always fits, and is forgotten within milliseconds."""
        return self.in_full(self.command([key], step_arguments(CHARGE, [Charge(_ROOMY, "")])))


def step_arguments(op: Op, charges: Sequence[Charge]) -> list[str]:
    """A quota's needs more after it; see `quotas.py`."""
    if op is CHARGE:
        return [
            "charge",
            *[
                f"{_describe(x.limit)} {x.amount} {x.max_wait}"
                + (_claim(x.claimant) if x.claimant else "")
                for x in charges
            ],
        ]
    arguments = [op.value]
    for charge in charges:
        if op is Op.RAISE:
            words = _level(level_of(charge))
        else:
            # Only a rate's cancellation and a slot's differ from an adjustment.
            is_plain = charge.reserves or charge.limit.algorithm.follows_calendar
            words = _amendment(charge.undone() if op is Op.CANCEL and is_plain else charge)
        claim = _claim(charge.claimant) if charge.claimant else ""
        arguments.append(f"{_describe(charge.limit)} {words}{claim}")
    return arguments


def _claim(claimant: Claimant) -> str:
    return f" ~{claimant.id} {claimant.weight!r} {claimant.waits:d}"


def _amendment(charge: Charge) -> str:
    leases = (f"{ticket}:{amount}" for ticket, amount in charge.leases)
    return f"{charge.amount} " + ",".join(map(str, (charge.ticket, *charge.other_tickets, *leases)))


def replay_argument(missed: Missed, *, may_be_baseline: bool) -> str:
    charge = missed.charge
    level = _level(missed.level) if missed.level else f"{charge.limit.capacity} 0"
    flags = {"i": missed.id, "r": missed.reset, "b": missed.is_baseline and may_be_baseline}
    letters = "".join(letter for letter, is_set in flags.items() if is_set)
    return f"{_describe(charge.limit)} {charge.amount} {charge.ticket} {level} {letters}"


def _level(report: Verdict) -> str:
    return f"{report.remaining} {report.reset_after}"


@lru_cache(maxsize=4096)
def _describe(limit: Limit) -> str:
    code = limit.algorithm.lua_code
    former = ALGORITHMS[FORMER_DEFAULT].lua_code if limit.former_budget else ""
    kind = (code.upper() if limit.shadow else code) + former
    return f"{kind} {limit.count} {limit.period} {limit.capacity}"


def read_outcome(reply: Any, charges: Sequence[Charge]) -> Outcome:
    fields = iter(whole_numbers(reply, 1 + 4 * len(charges)))
    delay, verdicts = next(fields), []
    for charge in charges:
        wait, remaining, reset_after, ticket = (
            next(fields),
            next(fields),
            next(fields),
            next(fields),
        )
        # NEVER is all ones in binary, so this checks that each is from 0 to NEVER.
        if not 0 <= wait | remaining | reset_after | ticket <= NEVER:
            raise nonsense()
        verdicts.append(Verdict(charge, wait, remaining, reset_after, ticket))
    if not _REFUSED <= delay <= NEVER:
        raise nonsense()
    return Outcome(False, verdicts) if delay == _REFUSED else Outcome(True, verdicts, delay)


def whole_numbers(reply: Any, length: int) -> list[int]:
    """Check a reply's shape, since whatever listens on that port may not be what we expect."""
    try:
        if type(reply) is list and len(reply) == length and type(sum(reply)) is int:
            return reply
    except TypeError:
        pass
    raise nonsense()


def nonsense() -> StoreError:
    return StoreError("its reply makes no sense; check the URL", maybe_applied=True)


# The delay in the reply to a step that needs a posting first.
_NEEDS_POSTING: Final = -2
# The edition and the spending that a posting was worked out from.
_BASIS: Final = Struct("<qq")


class QuotaStep:
    """One step that has a quota, over as many calls of the script as it takes."""

    def __init__(self, op: Op, charges: Sequence[Charge], editions: Editions, run: int) -> None:
        self._op, self._charges, self._editions, self._run = op, charges, editions, run
        # By position: the postings to send, each after its basis.
        self._postings: dict[int, tuple[bytes, Posting]] = {}

    def arguments(self, time: int) -> list[str | bytes]:
        """`time` is this host's. A new quota starts on that day, if it is also the server's."""
        op, charges, postings = self._op, self._charges, self._postings
        if postings:
            charges = [postings[i][1].rest if i in postings else x for i, x in enumerate(charges)]
        arguments: list[Any] = step_arguments(op, charges)
        for position, charge in enumerate(charges):
            if charge.limit.algorithm.follows_calendar:
                arguments[position + 1] += self._terms(charge, time)
        for position, (basis, posting) in postings.items():
            words = arguments[position + 1].encode()
            arguments[position + 1] = words + b"\n" + basis + posting.meter.pack() + posting.books
        return arguments

    def read(self, reply: Any) -> Outcome | None:
        """None if the step is to be sent again."""
        length = 1 + 4 * len(self._charges)
        if type(reply) is not list or len(reply) <= length or type(reply[length]) is not int:
            raise nonsense()
        is_done, time, strings = (
            reply[0] != _NEEDS_POSTING,
            reply[length],
            iter(reply[length + 1 :]),
        )
        outcome = read_outcome(reply[:length] if is_done else [0, *reply[1:length]], self._charges)
        verdicts, sent, self._postings = list(outcome.verdicts), self._postings, {}
        try:
            for position, verdict in enumerate(verdicts):
                if not verdict.charge.limit.algorithm.follows_calendar:
                    continue
                meter, books, former = next(strings), next(strings), next(strings)
                if self._op is Op.PEEK or not is_done:
                    if verdict.ticket or is_done:
                        basis, stored = _stored(meter, books, former, time)
                        posting = post(self._op, verdict.charge, stored, time, self._run)
                        self._postings[position] = basis, posting
                        verdicts[position] = report_on(verdict.charge, posting, time)
                else:
                    books = sent[position][1].books if position in sent else books
                    verdicts[position] = self._verdict(verdict, Meter.unpack(meter), books, time)
        except (StopIteration, TypeError, ValueError, OverflowError):
            raise nonsense() from None
        if self._op is Op.PEEK:
            return Outcome(
                not any(x.wait and not x.charge.limit.shadow for x in verdicts), verdicts
            )
        if is_done:
            return Outcome(outcome.allowed, verdicts, outcome.delay)
        return (
            Outcome(False, verdicts) if any(x.problem for _, x in self._postings.values()) else None
        )

    def _terms(self, charge: Charge, time: int) -> str:
        limit, schedule = charge.limit, schedule_of(charge)
        edition = self._editions.get((limit.tag, charge.who), 0)
        dates = _dates(schedule.around(time), schedule.day_around(time), kept_for(charge.who))
        return (
            f" | {limit.overage} {limit.rollover} {schedule.id} {self._run} {edition} "
            f"{charge.reserves:d} {dates}"
        )

    def _verdict(self, answer: Verdict, meter: Meter, books: bytes, time: int) -> Verdict:
        charge = answer.charge
        if not time < meter.ends_at <= time + LONGEST_WAIT:
            raise nonsense()
        if self._op is CHARGE:
            wait = wait_for(charge, meter, time) if answer.wait else 0
            verdict = verdict_on(charge, meter, time, wait, answer.ticket)
        else:
            verdict = look_at(charge.of_one(), meter, time)
            verdict.charge, verdict.ticket = charge, answer.ticket
        if books:
            verdict.books = bytes(books)
            self._editions.put((charge.limit.tag, charge.who), meter.edition)
        return verdict


@lru_cache(maxsize=4096)
def _dates(period: Boundaries, day: Boundaries, kept: int) -> str:
    start, end = max(day.start, period.start), min(day.end, period.end)
    return f"{period.start} {period.end} {start} {end} {period.end + kept}"


def _stored(packed: bytes, books: bytes, former: bytes, time: int) -> tuple[bytes, Stored]:
    """With the basis for a posting. A meter that the script could not have written is dropped."""
    old = Former.unpack(former[1:], "d") if former else None
    if old is not None and not old.starts_at <= old.ends_at <= time + LONGEST_WAIT:
        old = None
    if not packed:
        return _BASIS.pack(0, 0), Stored(None, None, old)
    meter = Meter.unpack(packed)
    is_sane = (
        0 <= meter.starts_at <= meter.day_start <= meter.day_end <= meter.ends_at
        and max(meter.ends_at, meter.written_at) <= time + LONGEST_WAIT
        and abs(meter.used) < NEVER
    )
    if not is_sane:
        return _BASIS.pack(meter.edition, NEVER), Stored(None, None, old)
    return _BASIS.pack(meter.edition, meter.used), Stored(meter, books, old)


_SWEEP_SOURCE: Final = lua_source("sweep")
_PAGE: Final = 1000
# Keys looked at for each quota that is added, so that the sweep outpaces a flood of new callers.
_LOOKS_FOR_EACH_ADDED: Final = 4
_SWEEP_EVERY: Final = 10 * SECOND


class QuotaSweep:
    """Quotas have no TTL, so a process that charges them looks at a page of keys at times."""

    def __init__(self, client: RedisClient, prefix: str, clock: Clock) -> None:
        self._client = client
        self._pattern = f"{prefix}:{{*}}:*:meter:*"
        self._clock = clock
        self._since_last = Stopwatch(clock)
        self._owed = 0
        self._is_in_use = False
        # At first they are random, so that short-lived processes do not all look at the same keys.
        self._cursors: defaultdict[str, int] = defaultdict(partial(randbits, 32))

    def note(self, verdicts: Sequence[Verdict]) -> None:
        self._is_in_use = True
        for verdict in verdicts:
            if isinstance(verdict, QuotaVerdict) and verdict.ticket == verdict.meter.line:
                self._owed += _LOOKS_FOR_EACH_ADDED

    async def run_if_due(self, io: IO) -> None:
        if not self._is_in_use or (
            self._owed < _PAGE and self._since_last.elapsed() < _SWEEP_EVERY
        ):
            return
        pages = max(1, self._owed // _PAGE)
        self._since_last, self._owed, self._is_in_use = Stopwatch(self._clock), 0, False
        with suppress(StoreError):
            for node in await self._client.topology.masters(io):
                for _ in range(pages if node.server.run_id else 0):
                    await self._sweep_page(io, node)

    async def _sweep_page(self, io: IO, node: Node) -> None:
        cursor, self._cursors[node.name] = self._cursors[node.name], 0
        reply = await node.call(io, ("SCAN", cursor, "MATCH", self._pattern, "COUNT", _PAGE))
        with suppress(TypeError, ValueError):  # the server does not allow SCAN, or that cursor
            cursor, keys = reply
            self._cursors[node.name] = int(cursor)
            if keys:
                now = self._clock.epoch()
                await node.call(io, *(("EVAL", _SWEEP_SOURCE, 1, key, now) for key in keys))
