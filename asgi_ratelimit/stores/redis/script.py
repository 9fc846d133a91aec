"""The Lua script: how a step is put to it, and how its reply is read."""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha1
from importlib.resources import files
from typing import Any

from ...core.algorithms import ALGORITHMS
from ...core.limit import Limit
from ...core.step import CHARGE, Charge, Op, Outcome, Verdict, level_of
from ...core.units import MAX_AMOUNT, MILLISECOND, NEVER
from ..contract import Missed, StoreError
from .endpoint import Command

# The delay in the reply to a step that was refused.
_REFUSED = -1
_ROOMY = Limit("trial", MAX_AMOUNT, MILLISECOND, MAX_AMOUNT)


def _source(main: str) -> str:
    def lua(name: str) -> str:
        return (files(__package__) / "lua" / f"{name}.lua").read_text("utf-8")

    names = {each.lua_code: each.lua_name for each in ALGORITHMS.values()}
    table = ", ".join(f"{code} = {name}" for code, name in names.items())
    registry = f"local ALGORITHMS = {{ {table} }}"
    return "\n".join([lua("arithmetic"), *map(lua, names.values()), registry, lua(main)])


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
        return self.in_full(self.command([key], step_arguments(CHARGE, [Charge(_ROOMY, "")])))


def step_arguments(op: Op, charges: Sequence[Charge]) -> list[str]:
    is_charge = op is CHARGE
    if not is_charge and op is Op.RAISE:
        return ["raise", *[f"{_describe(x.limit)} {_level(level_of(x))}" for x in charges]]
    arguments = ["charge" if is_charge else op.value]
    for charge in charges:
        detail = charge.max_wait if is_charge else _tickets(charge)
        arguments.append(f"{_describe(charge.limit)} {charge.amount} {detail}")
    return arguments


def _tickets(charge: Charge) -> str:
    return ",".join(map(str, (charge.ticket, *charge.other_tickets)))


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
    return f"{code.upper() if limit.shadow else code} {limit.count} {limit.period} {limit.capacity}"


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
            raise _nonsense()
        verdicts.append(Verdict(charge, wait, remaining, reset_after, ticket))
    if not _REFUSED <= delay <= NEVER:
        raise _nonsense()
    return Outcome(False, verdicts) if delay == _REFUSED else Outcome(True, verdicts, delay)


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
