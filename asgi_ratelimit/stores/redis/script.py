"""The Lua script: how a step is put to it, and how its reply is read."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from hashlib import sha1
from itertools import islice
from struct import iter_unpack
from typing import Any

from ...core.algorithms import ALGORITHMS, GCRA
from ...core.algorithms.quota import schedule_of
from ...core.limit import FORMER_DEFAULT, Limit
from ...core.periods import Boundaries
from ...core.step import CHARGE, Charge, Op, Outcome, QuotaVerdict, Verdict, level_of
from ...core.tally import WHOLE_SHARE, Tally
from ...core.units import MAX_AMOUNT, MILLISECOND, NEVER
from ..contract import Missed, StoreError
from .endpoint import Command
from .shared import lua_source

# The delay in the reply to a step that was refused.
_REFUSED = -1
_ROOMY = Limit("trial", MAX_AMOUNT, MILLISECOND, MAX_AMOUNT, GCRA)


def _source(main: str) -> str:
    names = {each.lua_code: each.lua_name for each in ALGORITHMS.values()}
    table = ", ".join(f"{code} = {name}" for code, name in names.items())
    # Inside a function, so that a step that needs none of them builds none.
    algorithms = [
        "local function build_algorithms()",
        *map(lua_source, ["arithmetic", *names.values()]),
        f"return {{ {table} }} end",
    ]
    parts = [lua_source("common"), *algorithms, lua_source(main)]
    return "\n".join(parts)


SOURCE = _source("step")
REPLAY_SOURCE = _source("replay")


class Script:
    def __init__(self) -> None:
        self.source = SOURCE
        self._sha = sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def command(self, keys: Sequence[str], arguments: Sequence[str]) -> Command:
        return ("EVALSHA", self._sha, str(len(keys)), *keys, *arguments)

    def in_full(self, command: Command) -> Command:
        """The same call with the script's text, for a server that does not have it yet."""
        _, _, *after_the_digest = command
        return ("EVAL", self.source, *after_the_digest)

    def trial(self, key: str) -> Command:
        """A real charge that always fits, and is forgotten within milliseconds."""
        return self.in_full(self.command([key], step_arguments(CHARGE, [Charge(_ROOMY, "")], int)))


def step_arguments(op: Op, charges: Sequence[Charge], epoch: Callable[[], int]) -> list[str]:
    """`epoch` gives this host's Unix time, around which a quota's boundaries are sent."""
    is_charge = op is CHARGE
    arguments = ["charge" if is_charge else op.value]
    for charge in charges:
        if is_charge:
            words = f"{_describe(charge.limit)} {charge.amount} {charge.max_wait}"
        elif op is Op.RAISE:
            words = f"{_describe(charge.limit)} {_level(level_of(charge))}"
        else:
            words = f"{_describe(charge.limit)} {charge.amount} {_tickets(charge)}"
        arguments.append(words + _terms(charge, epoch()) if charge.limit.schedule else words)
    return arguments


def _terms(charge: Charge, time: int) -> str:
    schedule = schedule_of(charge)
    shares = charge.limit.alert_at if charge.terms.takes_alerts else ()
    return _spell_terms(schedule.id, schedule.around(time), shares)


@lru_cache(maxsize=4096)
def _spell_terms(schedule_id: int, boundaries: Boundaries, shares: tuple[int, ...]) -> str:
    return f" | {schedule_id} {' '.join(map(str, boundaries))} {''.join(f',{x}' for x in shares)}"


def _spell_tally(tally: Tally) -> str:
    shares = "".join(f",{share}" for share in tally.alerted)
    ids = "".join(f";{id}" for (id,) in iter_unpack("<q", tally.grant_ids))
    period = f"{tally.starts_at} {tally.ends_at} {tally.schedule_id}"
    return f" | {period} {tally.used} {tally.granted} {shares}{ids}"


def _tickets(charge: Charge) -> str:
    return ",".join(map(str, (charge.ticket, *charge.other_tickets)))


def replay_argument(missed: Missed, time: int, *, may_be_baseline: bool) -> str:
    charge = missed.charge
    level = _level(missed.level) if missed.level else f"{charge.limit.capacity} 0"
    flags = {"i": missed.id, "r": missed.reset, "b": missed.is_baseline and may_be_baseline}
    letters = "".join(letter for letter, is_set in flags.items() if is_set)
    words = f"{_describe(charge.limit)} {charge.amount} {charge.ticket} {level} {letters}"
    if isinstance(missed.level, QuotaVerdict):
        return words + _terms(charge, time) + _spell_tally(missed.level.tally)
    return words


def _level(report: Verdict) -> str:
    return f"{report.remaining} {report.reset_after}"


@lru_cache(maxsize=4096)
def _describe(limit: Limit) -> str:
    code = limit.algorithm.lua_code
    former = ALGORITHMS[FORMER_DEFAULT].lua_code if limit.former_budget else ""
    kind = (code.upper() if limit.shadow else code) + former
    return f"{kind} {limit.count} {limit.period} {limit.capacity}"


def read_outcome(reply: Any, charges: Sequence[Charge]) -> Outcome:
    length = 1 + 4 * len(charges)
    has_tallies = type(reply) is list and len(reply) > length
    fields = iter(whole_numbers(reply, len(reply) if has_tallies else length))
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
            raise _nonsense()
        verdicts.append(Verdict(charge, wait, remaining, reset_after, ticket))
    if has_tallies:
        verdicts = [_with_tally(x, fields) if x.charge.limit.schedule else x for x in verdicts]
    if not _REFUSED <= delay <= NEVER or (has_tallies and next(fields, None) is not None):
        raise _nonsense()
    return Outcome(False, verdicts) if delay == _REFUSED else Outcome(True, verdicts, delay)


def _with_tally(verdict: Verdict, fields: Iterator[int]) -> QuotaVerdict:
    try:
        starts_at, ends_at, schedule_id, used, granted, new_alerts, alerts = islice(fields, 7)
        alerted = tuple(islice(fields, alerts))
    except ValueError:
        raise _nonsense() from None
    is_in_range = 0 <= starts_at | ends_at | schedule_id | used | granted <= NEVER
    is_in_range = is_in_range and len(alerted) <= WHOLE_SHARE
    if not is_in_range or (alerted and not 0 <= min(alerted) <= max(alerted) <= WHOLE_SHARE):
        raise _nonsense()
    return QuotaVerdict(
        verdict.charge,
        verdict.wait,
        verdict.remaining,
        verdict.reset_after,
        verdict.ticket,
        False,
        Tally(starts_at, ends_at, schedule_id, used, granted, alerted).pack(),
        granted,
        alerted[alerts - new_alerts :],
    )


def whole_numbers(reply: Any, length: int) -> list[int]:
    """Check a reply's shape, since whatever listens on that port may not be what we expect."""
    try:
        if type(reply) is list and len(reply) == length and type(sum(reply)) is int:
            return reply
    except TypeError:
        pass
    raise _nonsense()


def _nonsense() -> StoreError:
    return StoreError("its reply makes no sense; check the URL", maybe_applied=True)
