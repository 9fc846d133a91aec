"""The Lua script: how a step is put to it, and how its reply is read."""

from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from struct import Struct
from typing import Any, Final

from ...core.algorithms import ALGORITHMS, GCRA, quota
from ...core.books import Former, Stored
from ...core.limit import FORMER_DEFAULT, Limit
from ...core.meter import Meter, kept_for
from ...core.periods import Boundaries
from ...core.step import CHARGE, Charge, Op, Outcome, Verdict, level_of
from ...core.units import LONGEST_WAIT, MAX_AMOUNT, MILLISECOND, NEVER
from ...runtime.cache import BoundedCache
from ..contract import BudgetName, Missed, StoreError
from .connection import Command, digest_of

# The delay in the reply to a step that was refused, and to one that needs a posting first.
_REFUSED: Final = -1
_NEEDS_POSTING: Final = -2
# The edition and the spending that a posting was worked out from.
_BASIS: Final = Struct("<qq")
_ROOMY: Final = Limit("trial", MAX_AMOUNT, MILLISECOND, MAX_AMOUNT, GCRA)


def lua_source(name: str) -> str:
    return (files(__package__) / "lua" / f"{name}.lua").read_text("utf-8")


def _source() -> str:
    twins = {x.lua_code: x.lua_name for x in ALGORITHMS.values() if not x.follows_calendar}
    first = ("common", "usual", "arithmetic", "reservations", "quota", "fair")
    parts = list(map(lua_source, dict.fromkeys([*first, *twins.values()])))
    table = ", ".join(f"{code} = {name}" for code, name in twins.items())
    return "\n".join([*parts, f"local ALGORITHMS = {{ {table} }}", lua_source("step")])


SOURCE = _source()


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
    """A quota's needs more after it, which `QuotaStep` adds."""
    arguments = ["charge" if op is CHARGE else op.value]
    for charge in charges:
        if op is CHARGE:
            words = f"{charge.amount} {charge.max_wait}"
        elif op is Op.RAISE:
            words = _level(level_of(charge))
        else:
            # Only a rate's cancellation and a slot's differ from an adjustment.
            is_plain = charge.reserves or charge.limit.algorithm.follows_calendar
            words = _amendment(charge.undone() if op is Op.CANCEL and is_plain else charge)
        if claimant := charge.claimant:
            words += f" ~{claimant.id} {claimant.weight!r} {claimant.waits:d}"
        arguments.append(f"{_describe(charge.limit)} {words}")
    return arguments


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
    delay, verdicts, at = whole_numbers(reply, 1 + 4 * len(charges))[0], [], 1
    for charge in charges:
        wait, remaining, reset_after, ticket = reply[at : at + 4]
        at += 4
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


class QuotaStep:
    """One step that has a quota, over as many calls of the script as it takes.

    The script keeps the meter, and Python the books. When a step needs the books, the script does
    nothing and sends them. The step then goes again with a posting, which the script takes only if
    nobody else has posted meanwhile. So a caller's first charge of a day takes two round trips.
    """

    def __init__(
        self, op: Op, charges: Sequence[Charge], editions: BoundedCache[BudgetName, int], run: int
    ) -> None:
        self._op, self._charges, self._editions, self._run = op, charges, editions, run
        # By position: the postings to send, each after its basis.
        self._postings: dict[int, tuple[bytes, quota.Posting]] = {}

    def arguments(self, time: int) -> list[str | bytes]:
        """`time` is this host's. A new quota starts on that day, if it is also the server's."""
        op, charges, postings = self._op, self._charges, self._postings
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
        is_done, time = reply[0] != _NEEDS_POSTING, reply[length]
        strings = iter(reply[length + 1 :])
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
                        posting = quota.post(self._op, verdict.charge, stored, time, self._run)
                        self._postings[position] = basis, posting
                        verdicts[position] = quota.report_on(verdict.charge, posting, time)
                else:
                    books = sent[position][1].books if position in sent else books
                    verdicts[position] = self._verdict(verdict, Meter.unpack(meter), books, time)
        except (StopIteration, TypeError, ValueError, OverflowError):
            raise nonsense() from None
        if self._op is Op.PEEK:
            return Outcome(all(x.charge.limit.shadow or not x.wait for x in verdicts), verdicts)
        if is_done:
            return Outcome(outcome.allowed, verdicts, outcome.delay)
        has_problem = any(posting.problem for _, posting in self._postings.values())
        return Outcome(False, verdicts) if has_problem else None

    def _terms(self, charge: Charge, time: int) -> str:
        limit, schedule = charge.limit, quota.schedule_of(charge)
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
            wait = quota.wait_for(charge, meter, time) if answer.wait else 0
            verdict = quota.verdict_on(charge, meter, time, wait, answer.ticket)
        else:
            verdict = quota.look_at(charge.of_one(), meter, time)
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
